# The native kernels: one library, which Python loads with ctypes.
cmake_minimum_required(VERSION 3.20)
project(jaxmap LANGUAGES CXX)

option(JAXMAP_SANITIZE "Build with the address and undefined-behaviour sanitizers")
option(JAXMAP_BASELINE_ONLY "Leave out the builds for AVX2 and AVX-512")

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
set(native ${PROJECT_SOURCE_DIR}/jaxmap/_kernels/native)

if(NOT JAXLIB_INCLUDE)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0] + '/include', end='')"
    OUTPUT_VARIABLE JAXLIB_INCLUDE COMMAND_ERROR_IS_FATAL ANY)
endif()

add_library(_jaxmap_kernels MODULE ${native}/handlers.cc ${native}/ladder.cc)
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
set_property(SOURCE ${native}/handlers.cc PROPERTY COMPILE_DEFINITIONS JAXMAP_DIGEST="${digest}")

# One build of `cpu.cc` for each of a CPU's rows of the table, with its twofold rungs or with its others.
function(add_builds name vector_bytes twofold)
  file(STRINGS ${native}/kernels.def rows REGEX "^SOLVER.*kCpu" ENCODING UTF-8)
  foreach(row ${rows})
    if(twofold AND NOT row MATCHES kTwofold)
      continue()
    endif()
    string(REPLACE " " "" row ${row})
    string(REGEX MATCH "^SOLVER.([^,]+),[^,]+,([^,]+),([^,]+),([^,]+)," _ ${row})
    set(build ${name}_${CMAKE_MATCH_1})
    add_library(${build} OBJECT ${native}/cpu.cc)
    target_compile_definitions(${build} PRIVATE
      JAXMAP_BUILD=${build} JAXMAP_VECTOR_BYTES=${vector_bytes} JAXMAP_TWOFOLD=${twofold}
      JAXMAP_RUNG=${CMAKE_MATCH_1}Rung JAXMAP_HEADER=${CMAKE_MATCH_2}
      JAXMAP_FOR_FLOAT32=${CMAKE_MATCH_3} JAXMAP_FOR_FLOAT64=${CMAKE_MATCH_4})
    target_compile_options(${build} PRIVATE ${ARGN})
    target_link_libraries(_jaxmap_kernels PRIVATE ${build})
  endforeach()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64|AMD64" AND NOT JAXMAP_BASELINE_ONLY)
  target_compile_definitions(_jaxmap_kernels PRIVATE JAXMAP_HAS_AVX)
  add_builds(avx512 64 0 -mavx512f -mavx512vl -mavx512dq -mfma)
  add_builds(avx2 32 0 -mavx2 -mfma)
  add_builds(avx2_twofold 32 1 -mavx2 -mfma ${less})
  add_builds(baseline 16 0 ${less})
else()
  add_builds(baseline 16 0)
endif()
add_builds(baseline_twofold 16 1 ${less})
