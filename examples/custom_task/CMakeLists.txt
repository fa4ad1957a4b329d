cmake_minimum_required(VERSION 3.22)
project(custom_task LANGUAGES CXX)

if(NOT TARGET allstep::trainer)
  find_package(allstep REQUIRED)
endif()

add_executable(custom_task main.cpp)
target_link_libraries(custom_task PRIVATE allstep::trainer)
