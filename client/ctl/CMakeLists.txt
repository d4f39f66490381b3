pkg_check_modules(ZIP REQUIRED IMPORTED_TARGET libzip)

# The libraries are linked in, since a command should have its result within milliseconds.
add_executable(gpufusectl
  bench.c cache.c devices.c doctor.c explain.c explain_draw.c explain_offline.c import.c inputs.c
  known_answers.c main.c npz.c options.c publish.c self_test.c session.c spawn.c status.c submit.c text.c top.c trace.c tune.c
  workload.c)
target_link_libraries(gpufusectl PRIVATE
  gpufuse-client-static gpufuse-import-static gpufuse-compiler PkgConfig::ZIP)
