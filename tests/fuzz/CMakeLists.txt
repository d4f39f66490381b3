# Each target is an object library in every build, which keeps it compiling. With GPUFUSE_FUZZ, as
# `./dev fuzz` sets it, it is linked to libFuzzer too.
option(GPUFUSE_FUZZ "Build the fuzzers; needs clang" OFF)

function(fuzz_target name)
  add_library(fuzz-${name}-objects OBJECT ${name}.c)
  target_link_libraries(fuzz-${name}-objects PUBLIC ${ARGN})
  if(GPUFUSE_FUZZ)
    add_executable(fuzz-${name})
    target_link_libraries(fuzz-${name} PRIVATE fuzz-${name}-objects -fsanitize=fuzzer)
    add_dependencies(fuzzers fuzz-${name})
  endif()
endfunction()

add_custom_target(fuzzers)
fuzz_target(frames gpufuse-proto)
fuzz_target(npy gpufuse-import-static)
fuzz_target(onnx gpufuse-import-static)
fuzz_target(safetensors gpufuse-import-static)
fuzz_target(workload gpufuse-import-static gpufuse-compiler)
