# The kernels and their FFI handlers, compiled for the CPU.
cmake_minimum_required(VERSION 3.26)
project(jax_ops_emulator LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${KERNEL_DIR}/*.cc" "${KERNEL_DIR}/*.cu")
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
# Only this file sees XLA, so only it is built again for another JAX.
set_source_files_properties("${KERNEL_DIR}/ffi/handler.cc" PROPERTIES COMPILE_OPTIONS
                            "-isystem;${XLA_FFI_INCLUDE_DIR};-include;null_stream.h")
set_source_files_properties("${KERNEL_DIR}/module.cc" PROPERTIES COMPILE_DEFINITIONS
                            "JAX_OPS_ARCHITECTURES=\"80\"")

set(hardware mma.cc scheduler.cc tma.cc wgmma.cc)
nanobind_add_module(emulator NOMINSIZE NOSTRIP ${sources} exports.cc ${hardware})
set_source_files_properties(${hardware} PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")
set_target_properties(emulator PROPERTIES CXX_STANDARD 20 SUFFIX .so)
target_compile_definitions(emulator PRIVATE JAX_OPS_HOPPER)
# include/ comes first: its files stand in for CUDA's headers, the launches and the instructions.
target_include_directories(emulator PRIVATE include "${KERNEL_DIR}")
# A misaligned vector faults on a GPU, so it must here. Fibers have no shadow stacks.
target_compile_options(emulator PRIVATE -O1 -fno-strict-aliasing -fcf-protection=none -Wno-psabi
                       -fsanitize=alignment -fsanitize-undefined-trap-on-error
                       "SHELL:-include cuda_runtime.h")  # As nvcc does.
