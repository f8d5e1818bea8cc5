cmake_minimum_required(VERSION 3.24)
project(srcmtm LANGUAGES CXX)

option(SRCMTM_CUDA "Build the CUDA kernel where nvcc is found" ON)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

function(add_python_module name)
  pybind11_add_module(${name} NO_EXTRAS ${ARGN})
  target_include_directories(${name} PRIVATE csrc)
  install(TARGETS ${name} LIBRARY DESTINATION .)
endfunction()

# One module per instruction set, selected at run time. In a single module the linker could resolve
# an inline function in the portable code to its AVX-512 copy.
function(add_cpu_module name)
  file(GLOB sources CONFIGURE_DEPENDS csrc/cpu/*.cpp csrc/alignment/*.cpp)
  add_python_module(${name} ${sources})
  target_compile_definitions(${name} PRIVATE MODULE_NAME=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  endif()
endfunction()

set_source_files_properties(
  csrc/cpu/bindings.cpp csrc/cpu/program_bindings.cpp csrc/alignment/bindings.cpp
  PROPERTIES COMPILE_OPTIONS -O1)
add_cpu_module(_cpu_portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_module(_cpu_avx2 -mavx2 -mfma)
  add_cpu_module(_cpu_avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()

if(SRCMTM_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(SRCMTM_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # sm_75 is the minimum supported compute capability. GPUs after sm_90 JIT-compile its PTX.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  endif()
  enable_language(CUDA)
  add_python_module(_cuda csrc/cuda/bindings.cpp csrc/cuda/launch.cu)
  set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
endif()
