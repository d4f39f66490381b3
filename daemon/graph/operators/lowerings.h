/* The functions that operators.def names, with a file for each family. Each reads builder->in and
 * the attributes, checks shapes, and sets builder->out. A result may be left in f32 where a half
 * type is due. */
#pragma once

#include "daemon/graph/operators/operands.h"
#include "daemon/graph/stages/script.h"

typedef void lowering(struct builder *builder);

/* pointwise.c */
lowering lower_reals, lower_power, lower_modulo, lower_variadic, lower_mean, lower_clip, lower_gelu,
    lower_comparison, lower_is_infinite, lower_shift, lower_cast, lower_fill, lower_gated_gelu;

/* quantised.c */
lowering lower_quantize, lower_dequantize, lower_dynamic_quantize, lower_integer_matmul,
    lower_integer_convolution, lower_pack, lower_unpack;

/* shapes.c */
lowering lower_shape, lower_size, lower_range, lower_constant, lower_constant_of_shape,
    lower_reshape, lower_flatten, lower_squeeze, lower_unsqueeze;

/* views.c */
lowering lower_transpose, lower_expand, lower_tile, lower_depth_to_space, lower_space_to_depth,
    lower_slice, lower_split, lower_concat, lower_pad, lower_gather, lower_gather_elements,
    lower_gather_slices, lower_triangle, lower_crop_or_pad;

/* reductions.c */
lowering lower_reduce, lower_reduce_reals, lower_argument_of_greatest, lower_argument_of_least,
    lower_cumulative_sum, lower_along_axis;

/* scatters.c */
lowering lower_scatter_elements, lower_scatter_slices, lower_unpool, lower_fold, lower_top;

/* signals.c */
lowering lower_fourier, lower_short_fourier, lower_cosine_window, lower_mel_weights;

/* random.c */
lowering lower_uniform, lower_normal, lower_bernoulli, lower_multinomial, lower_dropout;

/* control.c and choices.c */
lowering lower_if, lower_loop, lower_count, lower_nonzero, lower_compress;

/* unique.c and detections.c */
void compute_unique(struct host_call *call);
void compute_suppression(struct host_call *call);

/* norms.c */
lowering lower_layer_norm, lower_rms_norm, lower_instance_norm, lower_group_norm, lower_batch_norm,
    lower_unit_norm, lower_mean_variance_norm, lower_local_response_norm;

/* products.c */
lowering lower_matmul, lower_gemm, lower_attention;
/* [batch..., m, k] times [batch..., k, n], where the batches are broadcast together. The wide
 * product of i8 is i32. */
struct tensor product_multiply(struct tensor a, struct tensor b);
struct tensor product_multiply_wide(struct tensor a, struct tensor b);

/* einsum.c and matrices.c */
lowering lower_einsum, lower_determinant, lower_grouped_matmul;

/* sequences.c */
lowering lower_rotary_embedding, lower_tensor_scatter, lower_reverse_sequence,
    lower_causal_convolution, lower_cumulative_product, lower_cumulative_log_sum;

/* recurrent.c */
lowering lower_rnn, lower_gru, lower_lstm;

/* classes.c */
lowering lower_one_hot, lower_eye, lower_hardmax, lower_loss;

/* sampling.c */
lowering lower_grid_sample, lower_affine_grid, lower_region_align, lower_deformed_convolution;

/* convolution.c */
lowering lower_convolution, lower_transposed_convolution;
/* The operation's convolution, of i8 padded with `fill`, in exact sums. */
struct tensor convolution_of_bytes(struct tensor x, struct tensor fill, struct tensor weights);

/* pooling.c and resize.c */
lowering lower_max_pool, lower_average_pool, lower_global_pool, lower_norm_pool, lower_resize;
