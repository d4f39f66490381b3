/* NVIDIA's GPUs under its own driver, whose OpenCL C takes inline PTX. That reaches fast functions,
 * shuffles within a warp, and the kinds in tensor_cores/. */
#include "daemon/kernels/kinds/reduce/team.h"
#include "daemon/kernels/targets/nvidia_attention.h"
#include "daemon/kernels/targets/targets.h"
#include "daemon/kernels/targets/tensor_cores/hopper.h"
#include "daemon/kernels/targets/tensor_cores/tensor_cores.h"
#include "daemon/kernels/writer/functions.h"

#define VENDOR 0x10de

static const char exp2_by_ptx[] = //
    "float exp2_float(float x) {\n"
    "asm(\"ex2.approx.ftz.f32 %0, %0;\" : \"+f\"(x));\n"
    "return x;\n"
    "}";

/* Correct rounding has a branch, which keeps the lanes from overlapping. */
static const char quotient_by_ptx[] = //
    "float quotient_float(float a, float b) {\n"
    "asm(\"rcp.approx.ftz.f32 %0, %0;\" : \"+f\"(b));\n"
    "return a * b;\n"
    "}";

static const char warp_functions[] = //
    "uint match_byte(uint byte) {\n"
    "uint peers = ~0u, alike;\n"
    "#pragma unroll\n"
    "for (uint bit = 1; bit < 256; bit *= 2) {\n"
    "asm volatile(\"{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.ballot.b32 %0, p, -1;\\n\"\n"
    "    \"@!p not.b32 %0, %0; }\" : \"=r\"(alike) : \"r\"(byte & bit));\n"
    "peers &= alike;\n"
    "}\n"
    "return peers;\n"
    "}\n\n"
    "uint shift_in_warp(uint word, int back) {\n"
    "asm volatile(\"shfl.sync.up.b32 %0, %0, %1, 0, -1;\" : \"+r\"(word) : \"r\"(back));\n"
    "return word;\n"
    "}\n\n"
    "void gather_warp(void) {\n"
    "asm volatile(\"bar.warp.sync -1;\" ::: \"memory\");\n"
    "}";

/* A wait that lasts seconds ends the kernel with an error. The compiler would share an atomic
 * addition among the warp, which then waits for its result at once. */
static const char signal_functions[] = //
    "void await_count(global uint *signal, uint count) {\n"
    "for (uint tries = 0, seen = 0; seen < count; tries++) {\n"
    "asm volatile(\"ld.acquire.gpu.global.u32 %0, [%1];\" : \"=r\"(seen) : \"l\"(signal) : \"memory\");\n"
    "if (tries == 1 << 25)\n"
    "    asm volatile(\"trap;\");\n"
    "}\n"
    "}\n\n"
    "void raise_count(global uint *signal, uint by) {\n"
    "asm volatile(\"red.release.gpu.global.add.u32 [%0], %1;\" :: \"l\"(signal), \"r\"(by) : \"memory\");\n"
    "}\n\n"
    "uint draw_number(global uint *counter) {\n"
    "uint number;\n"
    "asm volatile(\"atom.global.inc.u32 %0, [%1], 0x7fffffff;\" : \"=r\"(number) : \"l\"(counter));\n"
    "return number;\n"
    "}";

static const char prefetch_function[] = //
    "void prefetch_line(global const void *address) {\n"
    "asm volatile(\"prefetch.global.L2 [%0];\" :: \"l\"(address));\n"
    "}";

/* Adds the function of single numbers, and those of vectors up to `lanes`. */
static const char *add_by_halves(struct code *code, const char *name, const char *single, int arity,
                                 int lanes) {
    const char *template = single;
    if (lanes > 1)
        template =
            FILL(code,
                 arity == 1 ? "$T ${name}_$T($T x) {\nreturn ($T)(${half}(x.lo), ${half}(x.hi));\n}"
                            : "$T ${name}_$T($T a, $T b) {\n"
                              "return ($T)(${half}(a.lo, b.lo), ${half}(a.hi, b.hi));\n}",
                 "name", name, "half", add_by_halves(code, name, single, arity, lanes / 2));
    return function_add(code, name, template, GPUFUSE_F32, lanes);
}

static const char *fast_exp2(struct code *code, int lanes) {
    return add_by_halves(code, "exp2", exp2_by_ptx, 1, lanes);
}

static const char *fast_function(struct code *code, enum scalar scalar, int lanes) {
    if (scalar == SCALAR_QUOTIENT)
        return add_by_halves(code, "quotient", quotient_by_ptx, 2, lanes);
    if (scalar != SCALAR_ROUGH_EXP)
        return NULL;
    fast_exp2(code, lanes);
    return function_add(code, "rough_exp",
                        "$T rough_exp_$T($T x) {\nreturn exp2_$T(x * M_LOG2E_F);\n}", GPUFUSE_F32,
                        lanes);
}

static const char *fast_extreme(struct code *code, enum scalar scalar) {
    const char *name = scalar_rules[scalar].name;
    const char *template = PRINT(code,
                                 "float %s_float(float a, float b) {\n"
                                 "asm(\"%s.NaN.f32 %%0, %%0, %%1;\" : \"+f\"(a) : \"f\"(b));\n"
                                 "return a;\n"
                                 "}",
                                 name, name);
    return function_add(code, name, template, GPUFUSE_F32, 1);
}

static const char *pack_pair(struct code *code, enum gpufuse_dtype dtype) {
    const char *name = dtype_name(dtype);
    code_add_function(
        code,
        PRINT(code,
              "uint pack_%s(float low, float high) {\n"
              "uint pair;\n"
              "asm(\"cvt.rn.%sx2.f32 %%0, %%1, %%2;\" : \"=r\"(pair) : \"f\"(high), \"f\"(low));\n"
              "return pair;\n"
              "}",
              name, name));
    return PRINT(code, "pack_%s", name);
}

static const char *load_once(struct code *code) {
    code_add_function(code,
                      "uint4 load_once(global const void *from) {\n"
                      "uint a, b, c, d;\n"
                      "asm volatile(\"ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];\"\n"
                      "             : \"=r\"(a), \"=r\"(b), \"=r\"(c), \"=r\"(d) : \"l\"(from));\n"
                      "return (uint4)(a, b, c, d);\n"
                      "}");
    return "load_once";
}

static const char store_by_ptx[] = //
    "void store_${bytes}_if(int condition, global void *to, ${type} bits) {\n"
    "asm volatile(\"{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.global.${form}; }\"\n"
    "             :: \"r\"(condition), \"l\"(to), ${words});\n"
    "}";

static const char *store_if(struct code *code, int bytes) {
    const char *form = PRINT(code, "b%d [%%1], %%2", 8 * bytes), *words = "\"r\"(bits)";
    if (bytes == 8) {
        form = "v2.b32 [%1], {%2, %3}";
        words = "\"r\"(bits.x), \"r\"(bits.y)";
    } else if (bytes == 16) {
        form = "v4.b32 [%1], {%2, %3, %4, %5}";
        words = "\"r\"(bits.x), \"r\"(bits.y), \"r\"(bits.z), \"r\"(bits.w)";
    }
    code_add_function(code, FILL(code, store_by_ptx, "bytes", NUMBER(code, bytes), "type",
                                 type_name(code, GPUFUSE_U32, MAX(bytes / 4, 1)), "form", form,
                                 "words", words));
    return PRINT(code, "store_%d_if", bytes);
}

static void combine_in_warp(struct code *code, enum scalar scalar, struct value accumulator,
                            const char *width) {
    const char *swap = function_of_swap(code);
    const char *swapped =
        dtype_size(accumulator.dtype) <= 4
            ? PRINT(code, "as_$T(%s(as_uint($a), step))", swap)
            : PRINT(code, "as_$T((uint2)(%s(as_uint2($a).x, step), %s(as_uint2($a).y, step)))",
                    swap, swap);
    emit(code,
         "#pragma unroll\n"
         "for (int step = 1; step < 32; step *= 2) {\n"
         "if (step < %s) {",
         width);
    team_combine_into(code, scalar, accumulator, template_fill(code, swapped, &accumulator, 1));
    emit(code, "}\n}");
}

/* Each warp combines its own values in registers, and then those of all the team's warps. */
static bool combine_by_shuffles(struct code *code, enum scalar scalar, struct value accumulator) {
    if (code->schedule.work_group < WARP)
        return false;
    combine_in_warp(code, scalar, accumulator, "team");
    if (team_is_fixed(code) && code->schedule.team <= WARP)
        return true;
    const char *warps = code_name(code, "warps");
    emit_first(code, "local %s %s[GROUP / 32];", type_name(code, accumulator.dtype, 1), warps);
    emit(code,
         "if (team > 32 && item %% 32 == 0)\n"
         "    %s[item / 32] = %s;\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "if (team > 32) {\n"
         "%s = %s[(item - member) / 32 + (item & (team / 32 - 1))];",
         warps, accumulator.text, accumulator.text, warps);
    combine_in_warp(code, scalar, accumulator, "team / 32");
    emit(code, "}");
    return true;
}

static const struct kind *choose_kind(const struct subject *subject, const struct kind *portable) {
    if (portable == &product_kind && tensor_cores_take_product(subject))
        return &tensor_core_product_kind;
    if (portable == &thin_kind && tensor_cores_take_thin_product(subject))
        return &tensor_core_thin_kind;
    if (portable == &attention_kind && warps_take_attention(subject))
        return &warp_attention_kind;
    if (portable == &attention_kind && tensor_cores_take_attention(subject))
        return &tensor_core_attention_kind;
    return portable;
}

/* Tensor cores are of three sizes: Hopper's, those of the other large chips, and the rest. */
static double peak(const struct subject *subject) {
    int generation = subject->target->generation;
    if (traits_of(subject->group->kind)->factor_count == 0 || !tensor_cores_suit(subject))
        return generation <= 80 ? 128 : 256;
    double halves = generation == 90 ? 8192 : generation == 80 || generation == 100 ? 2048 : 1024;
    enum gpufuse_dtype dtype = subject->group->anchor->operands[0]->dtype;
    return dtype_is_half(dtype) ? halves : dtype == GPUFUSE_F64 ? halves / 16 : halves / 2;
}

/* Other drivers for this hardware report no generation, and take no inline PTX either. */
static bool claims_any(const struct identity *identity, const struct target *limits) {
    return !identity->is_cpu && identity->vendor == VENDOR && limits->generation > 0;
}

static bool claims_recent(const struct identity *identity, const struct target *limits) {
    return claims_any(identity, limits) && limits->generation >= 80;
}

/* The driver reports 48 KB of local memory, yet a static array may be as large as CUDA's. */
static void choose_matrix_step(struct target *target) {
    int sm = target->generation;
    target->matrix = sm == 90 ? MATRIX_WGMMA : MATRIX_MMA;
    target->has_copy_engine = sm == 90;
    target->multiplies_bytes = true;
    target->multiplies_doubles = sm == 80 || sm == 90;
    target->never_starves = true;
    target->has_convoys = true;
    target->repeats_writes = true;
    target->tile_bytes = (sm == 90 ? 227 : sm == 80 ? 163 : 99) << 10;
}

#define LIMITS(sm, units)                                                                          \
    {                                                                                              \
        .generation = (sm), .compute_units = (units), .max_work_group = 1024,                      \
        .local_bytes = 48 << 10, .argument_bytes = 4096, .max_buffer_bytes = 20ULL << 30,          \
        .has_f64 = true, .has_long_atomics = true                                                  \
    }

static const struct model_device models[] = {
    {.name = "nvidia-sm80", .limits = LIMITS(80, 108)},
    {.name = "nvidia-sm90", .limits = LIMITS(90, 132)},
    {.name = NULL},
};

/* The driver reports 256 work-items for kernels that run with more, so there the launch must tell.
 */
const struct family early_nvidia_family = {.claims = claims_any, .understates_work_groups = true};

const struct family nvidia_family = {
    .claims = claims_recent,
    .complete = choose_matrix_step,
    .models = models,
    .understates_work_groups = true,
    .rewrite = &hopper_rewrite,
    .function = fast_function,
    .exp2 = fast_exp2,
    .extreme = fast_extreme,
    .pack_pair = pack_pair,
    .load_once = load_once,
    .store_if = store_if,
    .combine_team = combine_by_shuffles,
    .warp_functions = warp_functions,
    .signal_functions = signal_functions,
    .prefetch_function = prefetch_function,
    .peak = peak,
    .choose_kind = choose_kind,
};
