pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET GLOBAL cmocka)

# unit_test(NAME LIBRARY...) builds test_NAME.c and has ctest run it.
function(unit_test name)
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE PkgConfig::CMOCKA ${ARGN})
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_test(NAME ${name} COMMAND test_${name})
endfunction()

unit_test(dtype gpufuse-proto m)
unit_test(import gpufuse-import)
unit_test(layout gpufuse-graph)
unit_test(shapes gpufuse-graph)
unit_test(sizes gpufuse-graph)
unit_test(geometry gpufuse-daemon)
