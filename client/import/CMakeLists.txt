pkg_check_modules(IMPORT_LIBRARIES REQUIRED IMPORTED_TARGET jansson libexif libpng libprotobuf-c stb)

# protobuf-c recurses as deep as a file nests. Only subgraphs and container types can nest, so our
# copy of the schema leaves them as bytes. Subgraphs are then decoded a level at a time.
find_file(ONNX_SCHEMA onnx/onnx.proto REQUIRED)
find_program(PROTOC_C protoc-c REQUIRED)
file(READ ${ONNX_SCHEMA} schema)
string(REGEX REPLACE "GraphProto (g|graphs) =" "bytes \\1 =" schema "${schema}")
string(REGEX REPLACE "TypeProto (elem_type|value_type) =" "bytes \\1 =" schema "${schema}")
# Older schemas lack a function's default attributes, and overloads.
if(NOT schema MATCHES "attribute_proto = 11")
  string(REPLACE "message FunctionProto {" "message FunctionProto { repeated AttributeProto attribute_proto = 11;" schema "${schema}")
endif()
if(NOT schema MATCHES "overload = 13")
  string(REPLACE "message FunctionProto {" "message FunctionProto { optional string overload = 13;" schema "${schema}")
  string(REPLACE "message NodeProto {" "message NodeProto { optional string overload = 8;" schema "${schema}")
endif()
file(GENERATE OUTPUT onnx.proto CONTENT "${schema}")
add_custom_command(OUTPUT onnx.pb-c.c onnx.pb-c.h
  COMMAND ${PROTOC_C} --c_out=. onnx.proto
  DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/onnx.proto)

add_library(gpufuse-import-objects OBJECT
  arrays.c constants.c document.c files.c entry/import.c npy.c
  picture.c safetensors.c save.c
  onnx/composition.c onnx/constant.c onnx/external.c onnx/functions.c
  onnx/lists.c onnx/model.c onnx/node.c onnx/order.c onnx/rewrite.c onnx/survey.c
  onnx/subgraph.c onnx/tensor.c onnx/translation.c onnx/upgrade.c ${CMAKE_CURRENT_BINARY_DIR}/onnx.pb-c.c)
target_include_directories(gpufuse-import-objects SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(gpufuse-import-objects PRIVATE gpufuse-proto PkgConfig::IMPORT_LIBRARIES)

add_library(gpufuse-import SHARED $<TARGET_OBJECTS:gpufuse-import-objects>)
target_link_libraries(gpufuse-import PRIVATE gpufuse-proto PkgConfig::IMPORT_LIBRARIES)
target_include_directories(gpufuse-import INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(gpufuse-import PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

# For this project's own programs and tests; it is not installed.
add_library(gpufuse-import-static STATIC $<TARGET_OBJECTS:gpufuse-import-objects>)
target_link_libraries(gpufuse-import-static PUBLIC gpufuse-proto PkgConfig::IMPORT_LIBRARIES)
