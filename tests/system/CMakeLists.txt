# The daemon, with faults.c wrapped round every function that it names.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS faults.c)
file(STRINGS faults.c wrapped REGEX "^(WRAP|ALLOCATOR|RELEASE)\\(")
list(TRANSFORM wrapped REPLACE "^(RELEASE\\(|[A-Z]+\\([^,]+, )([A-Za-z]+).*" "LINKER:--wrap=\\2")

add_executable(gpufused-faulty faults.c ${PROJECT_SOURCE_DIR}/daemon/main.c)
target_link_libraries(gpufused-faulty PRIVATE gpufuse-daemon)
target_link_options(gpufused-faulty PRIVATE ${wrapped})

add_executable(test-programs programs.c)
target_link_libraries(test-programs PRIVATE gpufuse-daemon)

add_library(mock-driver MODULE mock_driver.c)

if(ONNXRUNTIME_INCLUDE_DIR)
  add_executable(test-provider provider.c)
  target_include_directories(test-provider SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
  target_link_libraries(test-provider PRIVATE ${CMAKE_DL_LIBS})
endif()
