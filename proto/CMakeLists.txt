add_library(gpufuse-proto STATIC dtype.c error.c)
target_link_libraries(gpufuse-proto PUBLIC PkgConfig::MSGPACK)
