# Run at installation. The manual keeps the checkout's layout, so that its links hold. A link to
# what is not installed, such as the daemon's source, becomes plain text.
cmake_policy(VERSION 3.22)
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH source)
cmake_path(ABSOLUTE_PATH docdir BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}")

string(RANDOM name)
set(edited "${scratch}/manual-${name}")
file(GLOB pages RELATIVE "${source}" "${source}/README.md" "${source}/docs/*.md")
foreach(page IN LISTS pages)
  file(READ "${source}/${page}" text)
  string(REGEX REPLACE "\\[([^]]*)\\]\\((\\.\\./)?(client|daemon|packaging|proto|tests|dev)(/[^)]*)?\\)"
    "\\1" text "${text}")
  file(WRITE "${edited}/${page}" "${text}")
  cmake_path(GET page PARENT_PATH folder)
  file(INSTALL "${edited}/${page}" DESTINATION "${docdir}/${folder}")
endforeach()
file(REMOVE_RECURSE "${edited}")
