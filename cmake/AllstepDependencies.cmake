# Dependencies that several folders share. A folder finds what only it needs.

find_package(Threads REQUIRED)

if(SKBUILD)
  set(ALLSTEP_PYTHON "${Python_EXECUTABLE}")
  execute_process(COMMAND "${ALLSTEP_PYTHON}" "${CMAKE_CURRENT_LIST_DIR}/wheel_torch.py"
                  OUTPUT_VARIABLE LibTorch_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE
                  COMMAND_ERROR_IS_FATAL ANY)
elseif(NOT ALLSTEP_PYTHON)
  find_program(ALLSTEP_PYTHON NAMES python3 python HINTS "${PROJECT_SOURCE_DIR}/.venv/bin"
               DOC "The Python whose torch is used, and that runs the Python tests")
endif()

if(NOT ALLSTEP_LAUNCHER_ONLY)
  find_package(Deflate REQUIRED)
  find_package(Highway REQUIRED)
  find_package(nlohmann_json 3.10 REQUIRED)
  find_package(ZLIB REQUIRED)
endif()

if(ALLSTEP_WITH_TORCH AND NOT ALLSTEP_LAUNCHER_ONLY)
  find_package(LibTorch 2.11 REQUIRED)
  message(STATUS "allstep: LibTorch ${LibTorch_VERSION} in ${LibTorch_ROOT_DIR}")
endif()
