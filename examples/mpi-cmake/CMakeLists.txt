cmake_minimum_required(VERSION 3.16)
project(pi C)

find_package(MPI REQUIRED)
add_executable(pi pi.c)
target_link_libraries(pi MPI::MPI_C)
install(TARGETS pi)
