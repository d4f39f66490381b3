pkg_check_modules(IMPORT_LIBRARIES REQUIRED IMPORTED_TARGET jansson libprotobuf-c stb)

add_library(gpufuse-import-objects OBJECT
  arrays.c constants.c document.c files.c import.c npy.c picture.c safetensors.c save.c)
target_link_libraries(gpufuse-import-objects PRIVATE gpufuse-proto PkgConfig::IMPORT_LIBRARIES)

add_library(gpufuse-import SHARED $<TARGET_OBJECTS:gpufuse-import-objects>)
target_link_libraries(gpufuse-import PRIVATE gpufuse-proto PkgConfig::IMPORT_LIBRARIES)
target_include_directories(gpufuse-import INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(gpufuse-import PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

# For this project's own programs and tests; it is not installed.
add_library(gpufuse-import-static STATIC $<TARGET_OBJECTS:gpufuse-import-objects>)
target_link_libraries(gpufuse-import-static PUBLIC gpufuse-proto PkgConfig::IMPORT_LIBRARIES)
