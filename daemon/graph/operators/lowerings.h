/* The functions that operators.def names, with a file for each family. Each reads builder->in and
 * the attributes, checks shapes, and sets builder->out. A result may be left in f32 where a half
 * type is due. */
#pragma once

#include "daemon/graph/operators/operands.h"
#include "daemon/graph/stages/script.h"

typedef void lowering(struct builder *builder);

/* pointwise.c */
lowering lower_reals, lower_power, lower_modulo, lower_variadic, lower_mean, lower_clip, lower_gelu,
    lower_comparison, lower_is_infinite, lower_shift, lower_cast, lower_fill, lower_quantize,
    lower_dequantize;

/* shapes.c */
lowering lower_shape, lower_size, lower_range, lower_constant, lower_constant_of_shape,
    lower_reshape, lower_flatten, lower_squeeze, lower_unsqueeze;

/* views.c */
lowering lower_transpose, lower_expand, lower_tile, lower_depth_to_space, lower_space_to_depth,
    lower_slice, lower_split, lower_concat, lower_pad, lower_gather, lower_gather_elements,
    lower_gather_slices, lower_triangle;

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
lowering lower_layer_norm, lower_rms_norm, lower_instance_norm, lower_group_norm, lower_batch_norm;

/* products.c */
lowering lower_matmul, lower_gemm, lower_attention;

/* convolution.c */
lowering lower_convolution, lower_transposed_convolution;

/* pooling.c and resize.c */
lowering lower_max_pool, lower_average_pool, lower_global_pool, lower_resize;
