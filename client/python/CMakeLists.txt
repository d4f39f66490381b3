# pip's entry to the build: the wheel carries the two client libraries, and needs no OpenCL.
cmake_minimum_required(VERSION 3.22)
project(gpufuse-python LANGUAGES C)

set(GPUFUSE_DAEMON OFF CACHE BOOL "")
add_subdirectory(../.. gpufuse EXCLUDE_FROM_ALL)
add_subdirectory(../../packaging/python packaging)
install(FILES ../../LICENSE DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT python)
