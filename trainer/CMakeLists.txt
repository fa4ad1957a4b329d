find_package(cxxopts 3.1 REQUIRED)
find_path(Zip_INCLUDE_DIR zip.h REQUIRED)
find_library(Zip_LIBRARY zip REQUIRED)
find_package(JPEG QUIET)
find_package(PNG 1.6.31 QUIET)
find_path(Exif_INCLUDE_DIR libexif/exif-data.h)
find_library(Exif_LIBRARY exif)

# Only two files loop over a sample's numbers. More optimisation of the rest only slows the build.
add_compile_options($<$<CONFIG:Release>:-O1>)
if(NOT ALLSTEP_SANITIZE)
  set_source_files_properties(data/array.cpp data/transform.cpp
                              PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
endif()

# All that needs no LibTorch, and so builds quickly and runs under the sanitizers.
allstep_folder_sources(sources config data report)
list(FILTER sources EXCLUDE REGEX "/image(_absent)?\\.cpp$")
add_library(allstep_trainer_native OBJECT ${sources})
target_include_directories(allstep_trainer_native PUBLIC include)
target_include_directories(allstep_trainer_native SYSTEM
                           PRIVATE "${Zip_INCLUDE_DIR}" "${UTFCPP_INCLUDE_DIR}")
target_link_libraries(allstep_trainer_native
  PUBLIC allstep::collectives allstep_common nlohmann_json::nlohmann_json
  PRIVATE cxxopts::cxxopts "${Zip_LIBRARY}" Deflate::deflate ZLIB::ZLIB ${CMAKE_DL_LIBS})

if(JPEG_FOUND AND PNG_FOUND AND Exif_INCLUDE_DIR AND Exif_LIBRARY)
  message(STATUS "allstep: image folders through libjpeg, libpng and libexif")
  target_sources(allstep_trainer_native PRIVATE data/image.cpp)
  target_include_directories(allstep_trainer_native SYSTEM PRIVATE "${Exif_INCLUDE_DIR}")
  target_link_libraries(allstep_trainer_native PRIVATE JPEG::JPEG PNG::PNG "${Exif_LIBRARY}")
else()
  message(STATUS "allstep: no image folders, which need libjpeg, libpng and libexif")
  target_sources(allstep_trainer_native PRIVATE data/image_absent.cpp)
endif()

if(NOT ALLSTEP_WITH_TORCH)
  return()
endif()

allstep_folder_sources(sources commands loop tasks)
allstep_library(trainer ${sources})
target_link_libraries(allstep_trainer PUBLIC allstep::runtime PRIVATE allstep_trainer_native)

allstep_program(allstep-train main.cpp)
target_link_libraries(allstep-train PRIVATE allstep::trainer)
