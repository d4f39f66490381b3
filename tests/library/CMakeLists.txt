# These need a daemon, so tests/system/test_library.py runs them, and not ctest.
add_executable(test-library failures.c jobs.c main.c memory.c tensors.c workloads.c)
target_link_libraries(test-library PRIVATE gpufuse-client-static PkgConfig::CMOCKA)
target_link_options(test-library PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)
