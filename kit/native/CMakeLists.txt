# Builds every .cpp file of a package into cpu_kernels.so, and if asked every .cu file into cuda_kernels.so.
# The kit and each plugin link to this file from their own csrc/.
cmake_minimum_required(VERSION 3.20)
project(cpu_kernels LANGUAGES NONE)

include(CheckLanguage)

file(GLOB cuda_sources *.cu)
if(cuda_sources AND NOT "$ENV{TRAINBOOST_CUDA_ARCHITECTURES}" STREQUAL "")
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "TRAINBOOST_CUDA_ARCHITECTURES is set, but nvcc was not found. Put it on PATH, or unset that.")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{TRAINBOOST_CUDA_ARCHITECTURES}")
  enable_language(CUDA)
  add_library(cuda_kernels MODULE ${cuda_sources})
  # The CUDA runtime is linked in, so that the library needs only the driver.
  set_target_properties(cuda_kernels PROPERTIES PREFIX "" SUFFIX ".so" CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static
                                                CUDA_VISIBILITY_PRESET hidden)
  install(TARGETS cuda_kernels DESTINATION .)
endif()

check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "No GCC or Clang was found, so the CPU kernels are left out. Their PyTorch references will run.")
  return()
endif()
enable_language(CXX)

file(GLOB sources *.cpp)
add_library(cpu_kernels MODULE ${sources})
set_target_properties(cpu_kernels PROPERTIES PREFIX "" SUFFIX ".so" CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
# Not -ffast-math: infinities and NaN must reach the loss, and loading must not change the process's rounding mode.
target_compile_options(cpu_kernels PRIVATE -O3 -Wall -Wno-unused-function -fopenmp-simd -ffp-contract=fast
                                           -fno-math-errno -fno-trapping-math)
# Clang makes the resolver of a static VECTORISED function global, so each file that includes its header defines it.
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(cpu_kernels PRIVATE LINKER:--allow-multiple-definition)
endif()

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(cpu_kernels PRIVATE OpenMP::OpenMP_CXX)
endif()

install(TARGETS cpu_kernels DESTINATION .)
