add_executable(bench-planning planning.c)
target_link_libraries(bench-planning PRIVATE gpufuse-compiler)
