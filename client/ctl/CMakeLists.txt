# The libraries are linked in, since a command should have its result within milliseconds.
add_executable(gpufusectl
  bench.c cache.c devices.c doctor.c explain.c explain_draw.c explain_offline.c explain_times.c import.c inputs.c
  known_answers.c main.c npz.c options.c publish.c self_test.c session.c spawn.c status.c submit.c text.c top.c trace.c tune.c
  workload.c)
target_link_libraries(gpufusectl PRIVATE
  gpufuse-client-static gpufuse-import-static gpufuse-compiler)

# npz.c loads libzip at need. A wheel's copy is reached through an empty library that links it,
# since auditwheel carries only what is linked.
pkg_check_modules(ZIP REQUIRED IMPORTED_TARGET libzip)
if(SKBUILD)
  file(GENERATE OUTPUT zip.c CONTENT "")
  add_library(gpufuse-zip MODULE ${CMAKE_CURRENT_BINARY_DIR}/zip.c)
  target_link_libraries(gpufuse-zip PRIVATE -Wl,--no-as-needed PkgConfig::ZIP)
  add_dependencies(gpufusectl gpufuse-zip)
  set(zip_library $ORIGIN/libgpufuse-zip.so)
else()
  file(REAL_PATH ${ZIP_LINK_LIBRARIES} zip_file)
  string(REGEX MATCH "libzip\\.so\\.([0-9]+)" zip_library ${zip_file})
  set(ZIP_PACKAGE libzip${CMAKE_MATCH_1} PARENT_SCOPE)
endif()
set_source_files_properties(npz.c PROPERTIES
  COMPILE_DEFINITIONS ZIP_LIBRARY="${zip_library}" INCLUDE_DIRECTORIES "${ZIP_INCLUDE_DIRS}")
