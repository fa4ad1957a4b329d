# The installed tree, its CMake package and the CPack archive.

include(CMakePackageConfigHelpers)

# Lets installed targets find a library folder that is not ours. In a wheel that folder is another
# package's, wherever the environment is; otherwise it stays where the build found it.
function(allstep_install_rpath folder)
  if(SKBUILD)
    file(RELATIVE_PATH within "${LibTorch_ROOT_DIR}/.." "${folder}")
    set(folder "$ORIGIN/../../${within}")
  endif()
  foreach(target IN LISTS ARGN)
    if(TARGET ${target})
      set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH "${folder}")
    endif()
  endforeach()
endfunction()

if(TARGET allstep_runtime)
  allstep_install_rpath("${LibTorch_LIBRARY_DIR}"
                        allstep_runtime allstep_trainer allstep_cuda allstep-bench allstep-train)
  if(TARGET allstep_cuda)
    get_target_property(libraries TorchCuda::libraries INTERFACE_LINK_LIBRARIES)
    list(FILTER libraries INCLUDE REGEX "^/")
    foreach(library IN LISTS libraries)
      get_filename_component(folder "${library}" DIRECTORY)
      allstep_install_rpath("${folder}" allstep_cuda)
    endforeach()
  endif()

  set(torch_fallback "${LibTorch_ROOT_DIR}")
  if(SKBUILD)
    set(torch_fallback "\${PACKAGE_PREFIX_DIR}/../torch")
  endif()
  set(package lib/cmake/allstep)
  configure_package_config_file(cmake/allstepConfig.cmake.in allstepConfig.cmake
                                INSTALL_DESTINATION ${package} NO_SET_AND_CHECK_MACRO)
  write_basic_package_version_file(allstepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
  install(EXPORT allstep NAMESPACE allstep:: FILE allstepTargets.cmake DESTINATION ${package})
  install(FILES "${PROJECT_BINARY_DIR}/allstepConfig.cmake"
                "${PROJECT_BINARY_DIR}/allstepConfigVersion.cmake" cmake/FindLibTorch.cmake
          DESTINATION ${package})
  file(GLOB configs configs/*.toml configs/*.py)
  install(FILES ${configs} DESTINATION share/allstep/configs)
  install(FILES examples/mask_rcnn/job.toml examples/mask_rcnn/task.py
          DESTINATION share/allstep/examples/mask_rcnn)
endif()
install(FILES LICENSE README.md DESTINATION share/doc/allstep)

if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME "allstep-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR}")
  include(CPack)
endif()
