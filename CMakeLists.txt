# The native kernels: one library, which Python loads with ctypes.
cmake_minimum_required(VERSION 3.20)
project(jaxmap LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# Twofold numbers need each product rounded as it is written.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
# What seldom runs is optimised less, to keep the install short.
set(less -O1)
if(JAXMAP_SANITIZE)
  # Instrumented code is slow to optimise, but with -O0 throughout the largest tests never end.
  set(less -O0)
  add_compile_options(-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()
set(native ${PROJECT_SOURCE_DIR}/jaxmap/_solvers/kernels/native)

if(NOT JAXLIB_INCLUDE)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0] + '/include', end='')"
    OUTPUT_VARIABLE JAXLIB_INCLUDE COMMAND_ERROR_IS_FATAL ANY)
endif()

add_library(_jaxmap_kernels MODULE ${native}/handlers.cc)
set_target_properties(_jaxmap_kernels PROPERTIES PREFIX "" SUFFIX ".so")
target_include_directories(_jaxmap_kernels SYSTEM PRIVATE ${JAXLIB_INCLUDE})
target_link_libraries(_jaxmap_kernels PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _jaxmap_kernels DESTINATION .)

# Python computes the same checksum, and so knows a library that was built from other sources.
file(GLOB sources CONFIGURE_DEPENDS ${native}/[a-z]*.h ${native}/[a-z]*.cc ${native}/[a-z]*.def)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source ${sources})
  file(SHA256 ${source} digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA256 digest ${digests})
target_compile_definitions(_jaxmap_kernels PRIVATE JAXMAP_DIGEST="${digest}")

function(add_builds name vector_bytes)
  foreach(solver Primal Lasso Bounded Groups Dual Posterior Triangle Newton Windows)
    set(source cpu.cc)
    if(solver MATCHES "Newton|Windows")
      if(name MATCHES last)
        continue()
      endif()
      string(TOLOWER ${solver}.cc source)
    endif()
    add_library(${name}_${solver} OBJECT ${native}/${source})
    target_compile_definitions(${name}_${solver} PRIVATE JAXMAP_BUILD=${name}_${solver}
      JAXMAP_SOLVER=${solver} JAXMAP_${solver} JAXMAP_VECTOR_BYTES=${vector_bytes})
    target_compile_options(${name}_${solver} PRIVATE ${ARGN})
    target_link_libraries(_jaxmap_kernels PRIVATE ${name}_${solver})
  endforeach()
endfunction()

set(last -DJAXMAP_LAST ${less})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64|AMD64")
  add_builds(avx512 64 -mavx512f -mavx512vl -mavx512dq -mfma)
  add_builds(avx2 32 -mavx2 -mfma)
  add_builds(avx2_last 32 -mavx2 -mfma ${last})
  add_builds(baseline 16 ${less})
else()
  add_builds(baseline 16)
endif()
add_builds(baseline_last 16 ${last})
