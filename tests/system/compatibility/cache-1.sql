-- A cache of schema version 1, with one kernel and one tuning. Never change it.
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA application_id = 1735423334;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE stored_kernels (  key TEXT PRIMARY KEY NOT NULL, name TEXT NOT NULL, device TEXT NOT NULL,  driver TEXT NOT NULL, options TEXT NOT NULL, bytes INTEGER NOT NULL,  build_ms REAL NOT NULL, created INTEGER NOT NULL, last_used REAL NOT NULL,  hits INTEGER NOT NULL, checksum TEXT NOT NULL, source TEXT NOT NULL, binary BLOB NOT NULL);
INSERT INTO "stored_kernels" VALUES('c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1','map','a device','a driver','-cl-std=CL1.2',50,12.5,1700000000,1700000060.5,3,'8e1e6976f24ee87c04a0d9ece3bce2629264e67652cfc6a36dc83d11f4c2cd13','kernel void map(global float *x) { *x = 0; }',X'62696E617279');
CREATE TABLE stored_proofs (  key TEXT PRIMARY KEY NOT NULL, name TEXT NOT NULL, passed INTEGER NOT NULL);
CREATE TABLE stored_tunings (  key TEXT PRIMARY KEY NOT NULL, family TEXT NOT NULL, kernel TEXT NOT NULL,  name TEXT NOT NULL, kind TEXT NOT NULL, device TEXT NOT NULL, driver TEXT NOT NULL,  level TEXT NOT NULL, schedule TEXT NOT NULL, bytes_moved INTEGER NOT NULL,  before_us REAL NOT NULL, after_us REAL NOT NULL, created INTEGER NOT NULL);
INSERT INTO "stored_tunings" VALUES('a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2','b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3b3','c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1','map','map','a device','a driver','normal','group=256 lanes=4 repeat=1',32768,9.5,7.25,1700000030);
CREATE INDEX kernels_by_use ON stored_kernels (last_used, bytes);
CREATE INDEX tunings_by_family ON stored_tunings (family);
CREATE INDEX tunings_by_kernel ON stored_tunings (kernel);
CREATE TRIGGER tunings_go_with_kernels AFTER DELETE ON stored_kernels  BEGIN DELETE FROM stored_tunings WHERE kernel = old.key; END;
CREATE VIEW kernels AS SELECT key, name, device, driver, options, bytes, build_ms, created,  CAST(last_used AS INTEGER) AS last_used, hits, source FROM stored_kernels;
CREATE VIEW tunings AS SELECT key, family, kernel, name, kind, device, driver, level,  schedule, bytes_moved, before_us, after_us, created FROM stored_tunings;
COMMIT;
