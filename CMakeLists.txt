cmake_minimum_required(VERSION 3.26)
project(jax_ops LANGUAGES CXX)

option(JAX_OPS_STRICT "Fail on compiler warnings and register spills" OFF)
option(JAX_OPS_WITH_HOPPER "Build the sm90/ folders even if the architectures leave out 90" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)

# The folder of an installed Python package, or nothing. Does not import it.
function(find_python_package name result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print([*u.find_spec('${name}').submodule_search_locations][0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

# The compiler: the caller's choice, else the nvcc wheel, else whatever CMake finds.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_python_package(nvidia.cu13 wheel_toolkit)
  if(wheel_toolkit AND EXISTS "${wheel_toolkit}/bin/nvcc")
    set(CMAKE_CUDA_COMPILER "${wheel_toolkit}/bin/nvcc")
    string(APPEND CMAKE_CUDA_FLAGS " -L${wheel_toolkit}/lib")
    # This nvcc cannot parse the standard library of GCC 16.
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 16
       AND NOT DEFINED ENV{CUDAHOSTCXX})
      find_program(CMAKE_CUDA_HOST_COMPILER NAMES g++-15 g++-14 g++-13 g++-12)
      if(NOT CMAKE_CUDA_HOST_COMPILER)
        message(FATAL_ERROR "nvcc 13.0 needs GCC 15 or earlier, and this is GCC "
                "${CMAKE_CXX_COMPILER_VERSION}. Install g++-15, or name such a compiler in CUDAHOSTCXX.")
      endif()
    endif()
  endif()
endif()
# Before the language is enabled, since CMake's own test of the compiler needs it too.
string(APPEND CMAKE_CUDA_FLAGS " $ENV{CUDAFLAGS} -I\"${CMAKE_CURRENT_SOURCE_DIR}/cuda/toolchain\"")

# sm_80 code also runs on sm_86 and sm_89; the driver compiles its PTX for GPUs not named here.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80 90a-real 100-real 120-real)
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # The module must import where there is no driver.
enable_language(CUDA)
if(CMAKE_CUDA_ARCHITECTURES MATCHES "^(native|all|all-major)$")
  string(TOUPPER "${CMAKE_CUDA_ARCHITECTURES}" choice)
  string(REPLACE "-" "_" choice "${choice}")
  set(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES_${choice}})
endif()
if(NOT CMAKE_CUDA_ARCHITECTURES MATCHES "^[0-9]")
  message(FATAL_ERROR "CUDAARCHS must name GPUs, as in 89-real, or be native with a GPU present")
endif()
string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
set_source_files_properties(cuda/module.cc PROPERTIES COMPILE_DEFINITIONS
                            "JAX_OPS_ARCHITECTURES=\"${architectures}\"")

# Blackwell runs the portable kernels, so it needs only sm_80's PTX assembled once more.
if("80" IN_LIST CMAKE_CUDA_ARCHITECTURES)
  foreach(later 100 120)
    if("${later}-real" IN_LIST CMAKE_CUDA_ARCHITECTURES)
      list(REMOVE_ITEM CMAKE_CUDA_ARCHITECTURES ${later}-real)
      list(APPEND later_code "$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_80,code=sm_${later}>")
    endif()
  endforeach()
endif()

if(NOT XLA_FFI_INCLUDE_DIR)
  find_python_package(jaxlib jaxlib_folder)
  if(NOT jaxlib_folder)
    message(FATAL_ERROR "The build needs XLA's FFI headers: pip install jaxlib==0.10.2")
  endif()
  set(XLA_FFI_INCLUDE_DIR "${jaxlib_folder}/include")
endif()
find_python_package(nanobind nanobind_folder)
find_package(nanobind CONFIG REQUIRED HINTS "${nanobind_folder}/cmake")

function(configure_target target)
  set_target_properties(${target} PROPERTIES CXX_STANDARD 20 CUDA_STANDARD 20
                        CUDA_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${target} PRIVATE cuda)
  target_include_directories(${target} SYSTEM PRIVATE "${XLA_FFI_INCLUDE_DIR}"
                                                      ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  if(JAX_OPS_STRICT)
    target_compile_options(${target} PRIVATE
      $<$<COMPILE_LANGUAGE:CXX>:-Wall -Werror>
      $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings -Xptxas=--warn-on-spills,--warning-as-error>)
  endif()
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS cuda/*.cc cuda/*.cu)
file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS cuda/*.cu)
list(FILTER hopper_sources INCLUDE REGEX "/sm90/[^/]*$")
list(REMOVE_ITEM sources ${hopper_sources})
# These compile to the same PTX for every GPU, so the default build makes it only once.
if(CMAKE_CUDA_ARCHITECTURES STREQUAL "80;90a-real")
  set(shared_ptx_sources ${sources})
  list(FILTER shared_ptx_sources INCLUDE REGEX
       "/(ensemble|kl_div|losses|pooling)/sm80/[^/]*$|/(forward_wide|backward_one_pass|backward_in_pairs).cu$")
  list(FILTER shared_ptx_sources EXCLUDE REGEX "/overlapping.cu$")
  list(REMOVE_ITEM sources ${shared_ptx_sources})
endif()
nanobind_add_module(_cuda STABLE_ABI NOMINSIZE ${sources})
configure_target(_cuda)
target_compile_options(_cuda PRIVATE ${later_code})

if(JAX_OPS_WITH_HOPPER OR CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)90")
  add_library(hopper OBJECT ${hopper_sources})
  configure_target(hopper)
  set_target_properties(hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(_cuda PRIVATE hopper)
  target_compile_definitions(hopper PUBLIC JAX_OPS_HOPPER)
endif()

if(shared_ptx_sources)
  add_library(shared_ptx OBJECT ${shared_ptx_sources})
  configure_target(shared_ptx)
  set_target_properties(shared_ptx PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(shared_ptx PRIVATE ${later_code}
                         "--generate-code=arch=compute_80,code=[compute_80,sm_80,sm_90]")
  target_compile_definitions(shared_ptx PRIVATE JAX_OPS_HOPPER)
  target_link_libraries(_cuda PRIVATE shared_ptx)
endif()

install(TARGETS _cuda LIBRARY DESTINATION jax_ops)
