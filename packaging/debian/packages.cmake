# `cpack` in the build folder makes these. Only the daemon's package depends on OpenCL.
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The gpufuse authors <packages@gpufuse.invalid>"
  CACHE STRING "Who answers for the packages")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "fuses, tunes and runs operator graphs on OpenCL devices")
set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
set(CPACK_PRE_BUILD_SCRIPTS ${CMAKE_CURRENT_LIST_DIR}/policy.cmake)
set(CPACK_STRIP_FILES ON)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)

set(CPACK_DEBIAN_LIBRARIES_PACKAGE_NAME libgpufuse0)
set(CPACK_DEBIAN_LIBRARIES_DESCRIPTION "The client and import libraries.")
set(CPACK_DEBIAN_LIBRARIES_PACKAGE_CONTROL_EXTRA ${CMAKE_CURRENT_LIST_DIR}/triggers)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")

set(CPACK_DEBIAN_DEVELOPMENT_PACKAGE_NAME libgpufuse-dev)
set(CPACK_DEBIAN_DEVELOPMENT_DESCRIPTION "Headers, the static library, and files for builds.")
set(CPACK_DEBIAN_DEVELOPMENT_PACKAGE_DEPENDS "libgpufuse0 (= ${PROJECT_VERSION}), libmsgpack-dev")

set(CPACK_DEBIAN_CLIENT_PACKAGE_NAME gpufuse-client)
set(CPACK_DEBIAN_CLIENT_DESCRIPTION "The command gpufusectl, the manual and examples.")
set(CPACK_DEBIAN_CLIENT_PACKAGE_REPLACES "libgpufuse0 (<= 0.1.0)") # which held the licence

set(CPACK_DEBIAN_DAEMON_PACKAGE_NAME gpufuse)
set(CPACK_DEBIAN_DAEMON_DESCRIPTION "The daemon and its systemd units.")
set(CPACK_DEBIAN_DAEMON_PACKAGE_DEPENDS "gpufuse-client (= ${PROJECT_VERSION}), pocl-opencl-icd | opencl-icd")
set(CPACK_DEBIAN_DAEMON_PACKAGE_CONTROL_EXTRA
  ${CMAKE_CURRENT_LIST_DIR}/postinst ${CMAKE_CURRENT_LIST_DIR}/prerm ${CMAKE_CURRENT_LIST_DIR}/postrm)

include(CPack)
