add_executable(example-gelu gelu.c)
target_link_libraries(example-gelu PRIVATE gpufuse-client)
