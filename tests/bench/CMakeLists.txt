add_executable(bench-planning planning.c)
target_link_libraries(bench-planning PRIVATE gpufuse-compiler)

add_executable(bench-client client.c)
target_link_libraries(bench-client PRIVATE gpufuse-client-static m)

add_executable(bench-floor floor.c)
target_link_libraries(bench-floor PRIVATE gpufuse-daemon)
