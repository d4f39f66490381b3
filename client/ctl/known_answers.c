#include "client/ctl/known_answers.h"

#include <math.h>

#define EACH(index, count) for (int64_t index = 0; (index) < (count); (index)++)
#define DIMS(operand) (question->operands[operand].shape.dims)

size_t shape_element_count(const struct gpufuse_shape *shape) {
    size_t count = 1;
    EACH(axis, shape->rank) {
        count *= (size_t)shape->dims[axis];
    }
    return count;
}

static void multiply_add(const struct question *question, double *const *x, double *y) {
    EACH(i, DIMS(0)[0] * DIMS(0)[1]) {
        y[i] = x[0][i] * x[1][i % DIMS(0)[1]] + x[0][i];
    }
}

static void functions(const struct question *question, double *const *x, double *y) {
    EACH(i, DIMS(0)[0]) {
        double a = x[0][i], b = x[1][i];
        y[i] = exp(a) / sqrt(b) + tanh(a) + erf(a) + sin(b) + log(b);
    }
}

static void transpose(const struct question *question, double *const *x, double *y) {
    int64_t rows = DIMS(0)[0], columns = DIMS(0)[1];
    EACH(i, rows * columns) {
        y[i % columns * rows + i / columns] = x[0][i];
    }
}

static void gather(const struct question *question, double *const *x, double *y) {
    int64_t columns = DIMS(0)[1];
    EACH(i, DIMS(1)[0] * columns) {
        y[i] = x[0][(int64_t)x[1][i / columns] * columns + i % columns];
    }
}

static void sum_rows(const struct question *question, double *const *x, double *y) {
    EACH(i, DIMS(0)[0] * DIMS(0)[1]) {
        y[i / DIMS(0)[1]] += x[0][i];
    }
}

static void sum_columns(const struct question *question, double *const *x, double *y) {
    EACH(i, DIMS(0)[0] * DIMS(0)[1]) {
        y[i % DIMS(0)[1]] += x[0][i];
    }
}

static void find_greatest(const struct question *question, double *const *x, double *y) {
    EACH(row, DIMS(0)[0]) {
        const double *values = x[0] + row * DIMS(0)[1];
        EACH(i, DIMS(0)[1]) {
            if (values[i] > values[(int64_t)y[row]])
                y[row] = (double)i;
        }
    }
}

static void softmax(const struct question *question, double *const *x, double *y) {
    int64_t columns = DIMS(0)[1];
    EACH(row, DIMS(0)[0]) {
        double sum = 0;
        EACH(i, columns) {
            sum += exp(x[0][row * columns + i]);
        }
        EACH(i, columns) {
            y[row * columns + i] = 1024 * exp(x[0][row * columns + i]) / sum;
        }
    }
}

static void normalise(const struct question *question, double *const *x, double *y) {
    int64_t columns = DIMS(0)[1];
    EACH(row, DIMS(0)[0]) {
        const double *values = x[0] + row * columns;
        double mean = 0, variance = 0;
        EACH(i, columns) {
            mean += values[i] / (double)columns;
        }
        EACH(i, columns) {
            variance += (values[i] - mean) * (values[i] - mean) / (double)columns;
        }
        EACH(i, columns) {
            y[row * columns + i] = (values[i] - mean) / sqrt(variance + 1e-5) * x[1][i];
        }
    }
}

static void scan_rows(const struct question *question, double *const *x, double *y) {
    EACH(i, DIMS(0)[0] * DIMS(0)[1]) {
        y[i] = x[0][i] + (i % DIMS(0)[1] ? y[i - 1] : 0);
    }
}

static void product(const struct question *question, double *const *x, double *y) {
    int64_t depth = DIMS(0)[1], columns = DIMS(1)[1];
    EACH(i, DIMS(0)[0] * depth) {
        EACH(column, columns) {
            y[i / depth * columns + column] += x[0][i] * x[1][i % depth * columns + column];
        }
    }
}

/* One of the nine taps about `pixel`, in one plane of the first operand. */
static double tap_at(const struct question *question, const double *planes, int64_t plane,
                     int64_t pixel, int64_t tap, double outside) {
    int64_t height = DIMS(0)[2], width = DIMS(0)[3];
    int64_t row = pixel / width + tap / 3 - 1, column = pixel % width + tap % 3 - 1;
    bool is_inside = row >= 0 && row < height && column >= 0 && column < width;
    return is_inside ? planes[(plane * height + row) * width + column] : outside;
}

static void convolve(const struct question *question, double *const *x, double *y) {
    int64_t pixels = DIMS(0)[2] * DIMS(0)[3], filters = DIMS(1)[0], depth = DIMS(1)[1];
    int64_t groups = DIMS(0)[1] / depth;
    EACH(i, filters * pixels) {
        int64_t filter = i / pixels, first = filter / (filters / groups) * depth;
        EACH(k, depth * 9) {
            y[i] += tap_at(question, x[0], first + k / 9, i % pixels, k % 9, 0) *
                    x[1][filter * depth * 9 + k];
        }
    }
}

static void pool(const struct question *question, double *const *x, double *y) {
    int64_t pixels = DIMS(0)[2] * DIMS(0)[3];
    EACH(i, DIMS(0)[1] * pixels) {
        y[i] = -INFINITY;
        EACH(tap, 9) {
            y[i] = fmax(y[i], tap_at(question, x[0], i / pixels, i % pixels, tap, -INFINITY));
        }
    }
}

static void attend(const struct question *question, double *const *x, double *y) {
    int64_t length = DIMS(0)[2], width = DIMS(0)[3];
    EACH(query, DIMS(0)[1] * length) {
        double sum = 0;
        for (int64_t key = query / length * length; key <= query; key++) {
            double score = 0;
            EACH(i, width) {
                score += x[0][query * width + i] * x[1][key * width + i];
            }
            double weight = exp(score / sqrt((double)width));
            sum += weight;
            EACH(i, width) {
                y[query * width + i] += weight * x[2][key * width + i];
            }
        }
        EACH(i, width) {
            y[query * width + i] /= sum;
        }
    }
}

#define IN(dtype) (1U << GPUFUSE_##dtype)
#define SHAPE(...)                                                                                 \
    {                                                                                              \
        sizeof((int[]){__VA_ARGS__}) / sizeof(int), {                                              \
            __VA_ARGS__                                                                            \
        }                                                                                          \
    }
#define JSON(...) #__VA_ARGS__

/* clang-format off */
const struct question questions[] = {
    {"arithmetic",
     JSON({"op": "Mul", "in": ["a", "b"], "out": ["t"]},
          {"op": "Add", "in": ["t", "a"], "out": ["y"]}),
     {{SHAPE(1031, 1021), .least = 0, .most = 11}, {SHAPE(1021), .least = 0, .most = 9}}, SHAPE(1031, 1021),
     .answer = multiply_add, .is_tuned = true,
     .dtypes = IN(U8) | IN(I16) | IN(I32) | IN(I64) | IN(F16) | IN(BF16) | IN(F32) | IN(F64)},
    {"library functions",
     JSON({"op": "Exp", "in": ["a"], "out": ["exp"]},
          {"op": "Sqrt", "in": ["b"], "out": ["root"]},
          {"op": "Div", "in": ["exp", "root"], "out": ["ratio"]},
          {"op": "Tanh", "in": ["a"], "out": ["tanh"]},
          {"op": "Erf", "in": ["a"], "out": ["erf"]},
          {"op": "Sin", "in": ["b"], "out": ["sin"]},
          {"op": "Log", "in": ["b"], "out": ["log"]},
          {"op": "Sum", "in": ["ratio", "tanh", "erf", "sin", "log"], "out": ["y"]}),
     {{SHAPE(100003), .least = -40, .most = 40, .in_eighths = true}, {SHAPE(100003), .least = 1, .most = 999, .in_eighths = true}},
     SHAPE(100003), .answer = functions, .dtypes = IN(F32), .tolerance = 2e-5},
    {"a transpose", JSON({"op": "Transpose", "in": ["a"], "out": ["y"]}),
     {{SHAPE(1031, 1021), .least = -999, .most = 999}}, SHAPE(1021, 1031), .answer = transpose, .dtypes = IN(F32)},
    {"a gather", JSON({"op": "Gather", "in": ["a", "b"], "out": ["y"]}),
     {{SHAPE(5000, 67), .least = -999, .most = 999}, {SHAPE(4099), .least = 0, .most = 4999, .is_index = true}}, SHAPE(4099, 67),
     .answer = gather, .dtypes = IN(F32)},
    {"sums of rows", JSON({"op": "ReduceSum", "in": ["a", [1]], "out": ["y"]}),
     {{SHAPE(1031, 1021), .least = -9, .most = 9}}, SHAPE(1031, 1), .answer = sum_rows, .dtypes = IN(F32) | IN(I64)},
    {"sums of columns", JSON({"op": "ReduceSum", "in": ["a", [0]], "out": ["y"]}),
     {{SHAPE(1031, 1021), .least = -9, .most = 9}}, SHAPE(1, 1021), .answer = sum_columns, .dtypes = IN(F32)},
    {"a long sum", JSON({"op": "ReduceSum", "in": ["a", [1]], "out": ["y"]}),
     {{SHAPE(1, 4194319), .least = 0, .most = 3}}, SHAPE(1, 1), .answer = sum_rows, .dtypes = IN(F32)},
    {"ArgMax", JSON({"op": "ArgMax", "in": ["a"], "out": ["y"], "attrs": {"axis": 1}}),
     {{SHAPE(259, 4099), .least = -999, .most = 999}}, SHAPE(259, 1), .gives_index = true,
     .answer = find_greatest, .dtypes = IN(F32)},
    {"Softmax",
     JSON({"op": "Softmax", "in": ["a"], "out": ["t"]},
          {"op": "Mul", "in": ["t", 1024], "out": ["y"]}),
     {{SHAPE(513, 1000), .least = -16, .most = 16, .in_eighths = true}}, SHAPE(513, 1000),
     .answer = softmax, .dtypes = IN(F32), .tolerance = 1e-4, .is_tuned = true},
    {"LayerNormalization", JSON({"op": "LayerNormalization", "in": ["a", "b"], "out": ["y"]}),
     {{SHAPE(515, 768), .least = 0, .most = 99}, {SHAPE(768), .least = 1, .most = 3}}, SHAPE(515, 768),
     .answer = normalise, .dtypes = IN(F16), .tolerance = 1e-4},
    {"a long CumSum", JSON({"op": "CumSum", "in": ["a", 1], "out": ["y"]}),
     {{SHAPE(1, 2097169), .least = 0, .most = 3}}, SHAPE(1, 2097169), .answer = scan_rows, .dtypes = IN(F32)},
    {"CumSum of rows", JSON({"op": "CumSum", "in": ["a", 1], "out": ["y"]}),
     {{SHAPE(1031, 1021), .least = -9, .most = 9}}, SHAPE(1031, 1021), .answer = scan_rows, .dtypes = IN(I32)},
    {"a product of odd sizes", JSON({"op": "MatMul", "in": ["a", "b"], "out": ["y"]}),
     {{SHAPE(259, 301), .least = -2, .most = 2}, {SHAPE(301, 263), .least = -2, .most = 2}}, SHAPE(259, 263),
     .answer = product, .dtypes = IN(F16) | IN(F32), .is_tuned = true},
    {"a product of whole tiles", JSON({"op": "MatMul", "in": ["a", "b"], "out": ["y"]}),
     {{SHAPE(512, 256), .least = -2, .most = 2}, {SHAPE(256, 512), .least = -2, .most = 2}}, SHAPE(512, 512),
     .answer = product, .dtypes = IN(F16) | IN(BF16)},
    {"a row times a matrix", JSON({"op": "MatMul", "in": ["a", "b"], "out": ["y"]}),
     {{SHAPE(1, 4099), .least = -2, .most = 2}, {SHAPE(4099, 517), .least = -2, .most = 2}}, SHAPE(1, 517),
     .answer = product, .dtypes = IN(F32)},
    {"a convolution",
     JSON({"op": "Conv", "in": ["a", "b"], "out": ["y"], "attrs": {"pads": [1, 1, 1, 1]}}),
     {{SHAPE(1, 32, 33, 35), .least = -2, .most = 2}, {SHAPE(48, 32, 3, 3), .least = -2, .most = 2}}, SHAPE(1, 48, 33, 35),
     .answer = convolve, .dtypes = IN(F16) | IN(F32)},
    {"a depthwise convolution",
     JSON({"op": "Conv", "in": ["a", "b"], "out": ["y"],
           "attrs": {"pads": [1, 1, 1, 1], "group": 32}}),
     {{SHAPE(1, 32, 65, 67), .least = -9, .most = 9}, {SHAPE(32, 1, 3, 3), .least = -9, .most = 9}}, SHAPE(1, 32, 65, 67),
     .answer = convolve, .dtypes = IN(F32)},
    {"MaxPool",
     JSON({"op": "MaxPool", "in": ["a"], "out": ["y"],
           "attrs": {"pads": [1, 1, 1, 1], "kernel_shape": [3, 3]}}),
     {{SHAPE(1, 32, 65, 67), .least = -999, .most = 99}}, SHAPE(1, 32, 65, 67), .answer = pool, .dtypes = IN(F32)},
    {"causal attention",
     JSON({"op": "Attention", "in": ["a", "b", "c"], "out": ["y"], "attrs": {"is_causal": 1}}),
     {{SHAPE(1, 4, 259, 64), .least = -12, .most = 12, .in_eighths = true},
      {SHAPE(1, 4, 259, 64), .least = -12, .most = 12, .in_eighths = true}, {SHAPE(1, 4, 259, 64), .least = -4, .most = 4}},
     SHAPE(1, 4, 259, 64), .answer = attend, .dtypes = IN(F16) | IN(F32), .tolerance = 1e-4},
    {0},
};
/* clang-format on */
