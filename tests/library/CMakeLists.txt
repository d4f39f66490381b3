# These need a daemon, so tests/system/test_library.py runs them, and not ctest.
add_executable(test-library failures.c jobs.c main.c tensors.c workloads.c)
target_link_libraries(test-library PRIVATE gpufuse-client PkgConfig::CMOCKA)
