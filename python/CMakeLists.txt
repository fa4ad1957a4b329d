if(NOT Python_EXECUTABLE)
  set(Python_EXECUTABLE "${ALLSTEP_PYTHON}")
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_library(ALLSTEP_TORCH_PYTHON torch_python PATHS "${LibTorch_LIBRARY_DIR}" NO_DEFAULT_PATH REQUIRED)

# pybind11 is the copy among torch's headers, which its tensor conversions were compiled with.
set(package "${CMAKE_CURRENT_BINARY_DIR}/allstep")
allstep_folder_sources(binding core)
Python_add_library(allstep_python MODULE WITH_SOABI ${binding})
target_link_libraries(allstep_python PRIVATE allstep::trainer allstep_common "${ALLSTEP_TORCH_PYTHON}")
target_compile_definitions(allstep_python PRIVATE ALLSTEP_VERSION="${PROJECT_VERSION}")
set_target_properties(allstep_python PROPERTIES
  OUTPUT_NAME _core CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY "${package}")

# With this folder on PYTHONPATH the package works from the build tree.
file(GLOB_RECURSE sources RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS *.py *.pyi)
# The copy of a module that has since been moved must not be importable.
file(GLOB_RECURSE stale RELATIVE "${CMAKE_CURRENT_BINARY_DIR}" "${CMAKE_CURRENT_BINARY_DIR}/*.py")
list(REMOVE_ITEM stale ${sources})
foreach(copy IN LISTS stale)
  file(REMOVE "${CMAKE_CURRENT_BINARY_DIR}/${copy}")
endforeach()
foreach(source IN LISTS sources)
  configure_file("${source}" "${source}" COPYONLY)
endforeach()

# The whole version, such as 2.14.1+cu130. conda keeps torch's libraries apart from its package.
set(torch_folder "${LibTorch_ROOT_DIR}")
if(NOT EXISTS "${torch_folder}/version.py")
  execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/cmake/wheel_torch.py"
                  OUTPUT_VARIABLE torch_folder OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
file(STRINGS "${torch_folder}/version.py" torch_version REGEX "^__version__ = ")
string(REGEX REPLACE "^__version__ = .(.*).$" "\\1" torch_version "${torch_version}")
if(NOT torch_version MATCHES "^${LibTorch_VERSION}([^0-9]|$)")
  message(FATAL_ERROR "Python's torch is ${torch_version}, but LibTorch is ${LibTorch_VERSION}")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${torch_folder}/version.py")
file(CONFIGURE OUTPUT "${package}/torch-version.txt" CONTENT "${torch_version}\n")

if(SKBUILD)
  # torch's libraries are loaded by the time that this one is.
  set_target_properties(allstep_python PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS allstep_python LIBRARY DESTINATION .)
  install(FILES "${package}/torch-version.txt" DESTINATION .)
endif()
