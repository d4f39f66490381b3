# Run at installation, when the prefix is known. Writes the socket and the service, plain and as a
# template, for the system and for users.
cmake_policy(VERSION 3.22)

# CPack stages its files under a prefix of its own.
string(REGEX REPLACE "^.*/_CPack_Packages/.*/usr$" "/usr" prefix "${CMAKE_INSTALL_PREFIX}")
cmake_path(ABSOLUTE_PATH prefix)
cmake_path(ABSOLUTE_PATH bindir BASE_DIRECTORY "${prefix}")

function(install_unit_pair folder name)
  foreach(kind service socket)
    configure_file("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/gpufuse.${kind}.in"
                   "${scratch}/${name}.${kind}" @ONLY)
    file(INSTALL "${scratch}/${name}.${kind}" DESTINATION "${CMAKE_INSTALL_PREFIX}/${folder}")
    file(REMOVE "${scratch}/${name}.${kind}")
  endforeach()
  set(CMAKE_INSTALL_MANIFEST_FILES "${CMAKE_INSTALL_MANIFEST_FILES}" PARENT_SCOPE)
endfunction()

macro(install_units folder)
  set(title "")
  set(unit gpufuse)
  set(instance default)
  set(arguments "")
  install_unit_pair(${folder} gpufuse)

  # %i keeps the dashes of a UUID, and so does not unescape: choose a word of a name, not several.
  set(title " for the device %i")
  set(unit gpufuse@%i)
  set(instance %i)
  set(arguments " --instance %i --device %i")
  install_unit_pair(${folder} gpufuse@)
endmacro()

file(READ "${CMAKE_CURRENT_LIST_DIR}/confinement.conf" confinement)
set(access "SocketMode=0660\nSocketGroup=gpufuse")
set(target multi-user.target)
install_units(lib/systemd/system)

# Unlike lib/, share/ is searched under ~/.local too.
set(confinement "")
set(access "SocketMode=0600\nDirectoryMode=0700")
set(target default.target)
install_units(share/systemd/user)
