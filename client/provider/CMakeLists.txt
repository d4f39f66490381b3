# The library needs ONNX Runtime's headers and nothing else of it. `dev` puts them in build/.
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_ep_c_api.h
  HINTS ${PROJECT_SOURCE_DIR}/build $ENV{CONDA_PREFIX}/include
  PATH_SUFFIXES onnxruntime onnxruntime/core/session
  DOC "The folder of ONNX Runtime's C headers, 1.23 or later")
if(NOT ONNXRUNTIME_INCLUDE_DIR)
  message(NOTICE "Leaving out the ONNX Runtime provider: onnxruntime_ep_c_api.h was not found. "
    "Set ONNXRUNTIME_INCLUDE_DIR to its folder; conda-forge's onnxruntime-cpp has it.")
  add_custom_target(gpufuse-onnxruntime) # which a wheel's build asks for
  return()
endif()

add_library(gpufuse-onnxruntime MODULE
  attribute.c claim.c excerpt.c factory.c host.c link.c outline.c partition.c run.c)
target_include_directories(gpufuse-onnxruntime SYSTEM PRIVATE
  ${ONNXRUNTIME_INCLUDE_DIR} ${CMAKE_CURRENT_BINARY_DIR}/../import)
target_link_libraries(gpufuse-onnxruntime PRIVATE gpufuse-client-static gpufuse-import-static)
target_link_options(gpufuse-onnxruntime PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
