add_library(gpufuse-client-objects OBJECT
  builder.c connect.c connection.c job.c names.c receive.c report.c request.c state.c submit.c
  tensor.c workload.c)
target_link_libraries(gpufuse-client-objects PRIVATE gpufuse-proto)

add_library(gpufuse-client SHARED $<TARGET_OBJECTS:gpufuse-client-objects>)
target_link_libraries(gpufuse-client PRIVATE gpufuse-proto)
set_target_properties(gpufuse-client PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

# The static library is one object whose private symbols are local, so that none of them can clash
# with a program's own.
set(objects $<TARGET_OBJECTS:gpufuse-client-objects> $<TARGET_OBJECTS:gpufuse-proto>)
add_custom_command(OUTPUT gpufuse-client.o
  COMMAND ${CMAKE_LINKER} -r -o gpufuse-client.o ${objects}
  COMMAND ${CMAKE_OBJCOPY} --localize-hidden gpufuse-client.o
  DEPENDS gpufuse-client-objects gpufuse-proto ${objects}
  COMMAND_EXPAND_LISTS)
add_library(gpufuse-client-static STATIC gpufuse-client.o)
target_link_libraries(gpufuse-client-static INTERFACE ${MSGPACK_LINK_LIBRARIES})
set_target_properties(gpufuse-client-static PROPERTIES OUTPUT_NAME gpufuse-client LINKER_LANGUAGE C)

foreach(library gpufuse-client gpufuse-client-static)
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
endforeach()
