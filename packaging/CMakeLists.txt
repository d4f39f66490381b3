# What `cmake --install` installs, in four components, each of which CPack makes a Debian package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/gpufuse)
install(TARGETS gpufuse-client gpufuse-client-static gpufuse-import EXPORT gpufuse
  LIBRARY COMPONENT libraries NAMELINK_COMPONENT development
  ARCHIVE COMPONENT development
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(ONNXRUNTIME_INCLUDE_DIR)
  install(TARGETS gpufuse-onnxruntime DESTINATION ${CMAKE_INSTALL_LIBDIR}/gpufuse COMPONENT libraries)
endif()

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME development)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/gpufuse TYPE INCLUDE)
install(EXPORT gpufuse NAMESPACE gpufuse:: FILE gpufuse-config.cmake DESTINATION ${cmake_folder})
write_basic_package_version_file(gpufuse-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/gpufuse-config-version.cmake DESTINATION ${cmake_folder})

# The pkg-config files find the prefix from where they lie, so an installation may be moved.
file(RELATIVE_PATH up_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
string(REGEX REPLACE "/$" "" up_to_prefix ${up_to_prefix})
file(RELATIVE_PATH includedir ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(RELATIVE_PATH libdir ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_LIBDIR})
function(install_pkg_config name description private)
  configure_file(gpufuse.pc.in ${name}.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()
install_pkg_config(gpufuse-client "Run operator graphs on a gpufused daemon" -l${MSGPACK_LIBRARIES})
install_pkg_config(gpufuse-import "Read workloads, models and tensors from files" "")

if(NOT GPUFUSE_DAEMON)
  install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC COMPONENT libraries)
  return()
endif()

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME client)
install(TARGETS gpufusectl)
install(FILES man/gpufusectl.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES completion.bash RENAME gpufusectl
  DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs ${PROJECT_SOURCE_DIR}/examples
  ${PROJECT_SOURCE_DIR}/include TYPE DOC
  PATTERN __pycache__ EXCLUDE PATTERN CMakeLists.txt EXCLUDE PATTERN *.md EXCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)
install(FILES ${PROJECT_SOURCE_DIR}/systemd/confinement.conf
  DESTINATION ${CMAKE_INSTALL_DOCDIR}/systemd)
install(CODE "set(docdir \"${CMAKE_INSTALL_DOCDIR}\")
              set(scratch \"${CMAKE_CURRENT_BINARY_DIR}\")")
install(SCRIPT install_manual.cmake)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME daemon)
install(TARGETS gpufused)
install(FILES man/gpufused.8 DESTINATION ${CMAKE_INSTALL_MANDIR}/man8)
install(FILES ${PROJECT_SOURCE_DIR}/systemd/sysusers.conf RENAME gpufuse.conf
  DESTINATION lib/sysusers.d)
install(CODE "set(bindir \"${CMAKE_INSTALL_BINDIR}\")
              set(scratch \"${CMAKE_CURRENT_BINARY_DIR}\")")
install(SCRIPT ${PROJECT_SOURCE_DIR}/systemd/install_units.cmake)

include(debian/packages.cmake)
