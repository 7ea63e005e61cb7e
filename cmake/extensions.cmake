# The tiles for narrow weights that need more than AVX2, AVX-512 or NEON. Each is left out if the
# compiler or its assembler does not know the instructions.

include(CheckCSourceCompiles)

set(avx2_header immintrin.h)
set(avx512_header immintrin.h)
set(neon_header arm_neon.h)

# `base` is the instruction set that it extends, and `probe` a statement that uses it on the memory at `p`.
function(add_extension name base source probe)
  if(NOT TARGET rush_kernels_${base})
    return()
  endif()
  string(TOUPPER ${name} macro)
  string(TOUPPER ${base} base_macro)
  if(RUSH_EMULATE_AVX512)
    set(flags ${avx512_flags} "SHELL:-include ${PROJECT_SOURCE_DIR}/tests/c/narrow_model.h")
  else()
    set(flags ${${base}_flags} ${ARGN})
    list(JOIN flags " " CMAKE_REQUIRED_FLAGS)
    check_c_source_compiles("#include <${${base}_header}>
      void probe(void *p) { ${probe}; }
      int main(void) { return 0; }" RUSH_COMPILES_${macro})
    if(NOT RUSH_COMPILES_${macro})
      return()
    endif()
  endif()
  add_library(rush_kernels_${name} OBJECT src/cpu/kernels/${source})
  target_link_libraries(rush_kernels_${name} PRIVATE rush_internal)
  target_compile_definitions(rush_kernels_${name} PRIVATE KERNELS_${base_macro})
  target_compile_options(rush_kernels_${name} PRIVATE ${flags})
  if(RUSH_SANITIZE OR RUSH_EMULATE_AVX512)
    target_compile_definitions(rush_kernels_${name} PRIVATE KERNELS_COMPACT)
  endif()
  set_property(SOURCE src/cpu/cpu.c APPEND PROPERTY COMPILE_DEFINITIONS HAS_${macro})
  set(objects ${objects} $<TARGET_OBJECTS:rush_kernels_${name}> PARENT_SCOPE)
endfunction()

add_extension(avx_vnni avx2 x86/vnni.c "__m256i *v = p; *v = _mm256_dpbusd_avx_epi32(*v, *v, *v)"
              -mavxvnni)
add_extension(avx512_vnni avx512 x86/vnni.c "__m512i *v = p; *v = _mm512_dpbusd_epi32(*v, *v, *v)"
              -mavx512vnni)
add_extension(avx512_bf16 avx512 x86/bf16.c
              "__m512 *v = p; *v = _mm512_dpbf16_ps(*v, (__m512bh)*v, (__m512bh)*v)" -mavx512bf16)
add_extension(amx avx512 x86/amx.c
              "_tile_loadconfig(p); _tile_dpbf16ps(0, 1, 2); _tile_dpbusd(0, 1, 2)"
              -mamx-tile -mamx-bf16 -mamx-int8)
add_extension(neon_dotprod neon arm/dotprod.c
              "int32x4_t *v = p; *v = vdotq_s32(*v, (int8x16_t)*v, (int8x16_t)*v)"
              -march=armv8.2-a+dotprod)
