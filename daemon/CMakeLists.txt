find_package(Threads REQUIRED)
pkg_check_modules(DAEMON REQUIRED IMPORTED_TARGET
  OpenCL inih jansson libsodium libsystemd libuv sqlite3)

add_library(gpufuse-daemon STATIC
  base/key.c base/log.c base/quota.c base/table.c base/workers.c
  cache/bundle.c cache/cache.c cache/database.c cache/upkeep.c
  runtime/assistants.c runtime/build.c runtime/catalogue.c runtime/command.c runtime/convoy.c
  runtime/device.c runtime/executable.c runtime/lane.c runtime/matrix.c runtime/memory.c
  runtime/model.c runtime/pin.c runtime/program.c runtime/runtime.c runtime/scheduler.c
  runtime/search.c runtime/step.c runtime/trace.c runtime/trial.c runtime/tuner.c runtime/turns.c
  runtime/watchdog.c runtime/weights.c
  server/client.c server/commands.c server/configuration.c server/constants.c server/damage.c
  server/geometry.c server/handles.c server/inquiries.c server/jobs.c server/listener.c
  server/mailbox.c server/operands.c server/plans.c server/publishing.c server/queue.c
  server/reports.c server/request.c server/server.c server/submission.c server/tensor.c
  server/upkeep.c server/workload.c)
target_link_libraries(gpufuse-daemon PUBLIC gpufuse-compiler PkgConfig::DAEMON Threads::Threads)

add_executable(gpufused main.c)
target_link_libraries(gpufused PRIVATE gpufuse-daemon)
