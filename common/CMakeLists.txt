# Both libraries are used as headers only, so that the launcher loads nothing but libc.
find_path(TOMLPLUSPLUS_INCLUDE_DIR toml++/toml.h REQUIRED)
find_path(UTFCPP_INCLUDE_DIR utf8.h PATH_SUFFIXES utf8cpp REQUIRED)
# For the same reason nettle is linked statically where it can be; a wheel then needs no copy of it.
find_path(NETTLE_INCLUDE_DIR nettle/hmac.h REQUIRED)
find_library(NETTLE_LIBRARY NAMES libnettle.a nettle REQUIRED)

allstep_folder_sources(sources . config)
add_library(allstep_common STATIC ${sources})
# Private headers are named by their path in the source tree.
target_include_directories(allstep_common PUBLIC "${PROJECT_SOURCE_DIR}" include)
target_include_directories(allstep_common SYSTEM PRIVATE
  "${TOMLPLUSPLUS_INCLUDE_DIR}" "${UTFCPP_INCLUDE_DIR}" "${NETTLE_INCLUDE_DIR}")
target_link_libraries(allstep_common PUBLIC Threads::Threads ${CMAKE_DL_LIBS}
                      PRIVATE "${NETTLE_LIBRARY}")
# A process may load another version of nettle, as GnuTLS does, whose symbols must not meet ours.
target_link_options(allstep_common INTERFACE LINKER:--exclude-libs,libnettle.a)
if(NOT ALLSTEP_LAUNCHER_ONLY)
  install(DIRECTORY include/ DESTINATION include)
endif()
