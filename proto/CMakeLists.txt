add_library(gpufuse-proto STATIC
  address.c buffer.c channel.c dtype.c error.c message.c ring.c view.c writer.c)
target_link_libraries(gpufuse-proto PUBLIC PkgConfig::MSGPACK)
