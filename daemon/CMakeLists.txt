find_package(Threads REQUIRED)
pkg_check_modules(DAEMON REQUIRED IMPORTED_TARGET
  OpenCL inih jansson libsodium libsystemd libuv sqlite3>=3.25)

add_library(gpufuse-daemon STATIC
  base/folders.c
  base/key.c
  base/log.c
  base/quota.c
  base/table.c
  base/workers.c
  cache/bundle.c
  cache/cache.c
  cache/database.c
  cache/upkeep.c
  runtime/build/compile.c
  runtime/build/compile_helper.c
  runtime/build/compilers.c
  runtime/build/launcher.c
  runtime/build/program.c
  runtime/device/catalogue.c
  runtime/device/device.c
  runtime/device/drivers.c
  runtime/device/memory.c
  runtime/device/pin.c
  runtime/device/pocl.c
  runtime/device/trace.c
  runtime/device/watchdog.c
  runtime/dispatch/batch.c
  runtime/dispatch/boarding.c
  runtime/dispatch/command.c
  runtime/dispatch/device_queue.c
  runtime/dispatch/fair_shares.c
  runtime/dispatch/scheduler.c
  runtime/dispatch/staging.c
  runtime/models/eviction.c
  runtime/models/executable.c
  runtime/models/model.c
  runtime/models/weights.c
  runtime/runtime.c
  runtime/tune/matrix_self_test.c
  runtime/tune/profile.c
  runtime/tune/search.c
  runtime/tune/trial.c
  runtime/tune/tuner.c
  server/connections/client.c
  server/connections/handles.c
  server/connections/latencies.c
  server/connections/notices.c
  server/jobs/carrying.c
  server/jobs/company.c
    server/jobs/foresight.c
    server/jobs/homes.c
  server/jobs/job_writing.c
  server/jobs/operands.c
  server/jobs/queue.c
  server/jobs/run.c
  server/jobs/run_host.c
  server/jobs/run_loops.c
  server/jobs/submission.c
  server/jobs/unbound.c
  server/loop/mailbox.c
  server/objects/damage.c
  server/objects/geometry.c
  server/objects/improvements.c
  server/objects/planning.c
  server/objects/plans.c
  server/objects/state.c
  server/objects/storage.c
  server/objects/tensor.c
  server/objects/user.c
  server/objects/workload.c
  server/requests/call.c
  server/requests/constants.c
  server/requests/inquiries.c
  server/requests/jobs.c
  server/requests/publishing.c
  server/requests/ranges.c
  server/requests/reports.c
  server/requests/session.c
  server/requests/states.c
  server/requests/tensors.c
  server/requests/upkeep.c
  server/requests/workloads.c
  server/server.c
  server/setup/background.c
  server/setup/configuration.c
  server/setup/listener.c)
target_link_libraries(gpufuse-daemon PUBLIC gpufuse-compiler PkgConfig::DAEMON Threads::Threads)

add_executable(gpufused main.c)
target_link_libraries(gpufused PRIVATE gpufuse-daemon)
