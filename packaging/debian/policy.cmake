# Run by CPack on the staged files: adds what Debian's policy asks of each package.
file(READ "${CPACK_RESOURCE_FILE_LICENSE}" licence)
string(TIMESTAMP date "%a, %d %b %Y %H:%M:%S +0000" UTC)

foreach(component IN LISTS CPACK_COMPONENTS_ALL)
  string(TOUPPER ${component} upper)
  set(package ${CPACK_DEBIAN_${upper}_PACKAGE_NAME})
  set(share "${CPACK_TEMPORARY_DIRECTORY}/${component}/usr/share")
  file(WRITE "${share}/doc/${package}/copyright" "${licence}")
  file(WRITE "${share}/doc/${package}/changelog"
    "gpufuse (${CPACK_PACKAGE_VERSION}) unstable; urgency=medium\n\n"
    "  * Built from gpufuse ${CPACK_PACKAGE_VERSION}.\n\n"
    " -- ${CPACK_PACKAGE_CONTACT}  ${date}\n")
  file(GLOB pages "${share}/man/*/*")
  execute_process(COMMAND gzip -9n "${share}/doc/${package}/changelog" ${pages}
    COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND chmod -R u=rwX,go=rX "${share}" COMMAND_ERROR_IS_FATAL ANY)
endforeach()
