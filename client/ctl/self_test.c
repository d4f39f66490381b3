#include "client/ctl/self_test.h"

#include "client/ctl/known_answers.h"
#include "proto/dtype.h"
#include "proto/error.h"

#include <gpufuse/import.h>
#include <math.h>

#define HALF_TOLERANCE 5e-3 /* in place of a question's, since steps between may be rounded */

/* One question in one type. */
struct asking {
    struct session *session;
    const struct question *question;
    enum gpufuse_dtype dtype;
    struct gpufuse_workload *workload;
    struct gpufuse_tensor *inputs[MAX_OPERANDS], *output;
    double *operands[MAX_OPERANDS], *answer;
};

static size_t operand_count(const struct question *question) {
    size_t count = 0;
    while (count < MAX_OPERANDS && question->operands[count].shape.rank > 0)
        count++;
    return count;
}

static enum gpufuse_dtype asking_dtype(const struct asking *asking, bool is_index) {
    return is_index ? GPUFUSE_I64 : asking->dtype;
}

static void number_store(enum gpufuse_dtype dtype, void *data, size_t index, double number) {
    element_store(dtype, data, index,
                  dtype_is_float(dtype) ? (union element){.real = number}
                                        : (union element){.integer = (int64_t)number});
}

static double number_load(enum gpufuse_dtype dtype, const void *data, size_t index) {
    union element element = element_load(dtype, data, index);
    return dtype_is_float(dtype) ? element.real : (double)element.integer;
}

static bool asking_load(struct asking *asking) {
    struct session *session = asking->session;
    const struct question *question = asking->question;
    const char *ports = "";
    for (size_t i = 0; i < operand_count(question); i++) {
        const struct operand *operand = &question->operands[i];
        const char *dims = "";
        for (int axis = 0; axis < operand->shape.rank; axis++)
            dims = session_format(session, "%s%s%d", dims, axis ? "," : "",
                                  (int)operand->shape.dims[axis]);
        ports = session_format(session, "%s%s{\"name\":\"%c\",\"dtype\":\"%s\",\"shape\":[%s]}",
                               ports, i ? "," : "", "abc"[i],
                               dtype_name(asking_dtype(asking, operand->is_index)), dims);
    }
    const char *text =
        session_format(session, "{\"version\":1,\"inputs\":[%s],\"ops\":[%s],\"outputs\":[\"y\"]}",
                       ports, question->ops);
    struct gpufuse_import *import =
        OWN(session, gpufuse_import_free,
            gpufuse_import_memory(GPUFUSE_FORMAT_JSON, text, strlen(text), NULL, &session->error));
    size_t size;
    const void *encoded = gpufuse_import_workload(import, &size);
    asking->workload =
        gpufuse_workload_load(session->connection, encoded, size, NULL, 0, &session->error);
    return asking->workload != NULL;
}

/* A shared tensor, and as many numbers on the host. */
static bool asking_make(struct asking *asking, const struct gpufuse_shape *shape, bool is_index,
                        struct gpufuse_tensor **tensor, double **numbers) {
    struct session *session = asking->session;
    if (!(*numbers = calloc(shape_element_count(shape), sizeof **numbers)))
        return error_out_of_memory(&session->error);
    *tensor = gpufuse_tensor_shared(session->connection, asking_dtype(asking, is_index), shape,
                                    &session->error);
    return *tensor != NULL;
}

static bool asking_prepare(struct asking *asking) {
    const struct question *question = asking->question;
    unsigned short seed[3] = {1, 2, 3};
    for (size_t i = 0; i < operand_count(question); i++) {
        const struct operand *operand = &question->operands[i];
        if (!asking_make(asking, &operand->shape, operand->is_index, &asking->inputs[i],
                         &asking->operands[i]))
            return false;
        void *data = gpufuse_tensor_data(asking->inputs[i]);
        for (size_t at = 0, count = shape_element_count(&operand->shape); at < count; at++) {
            long drawn =
                operand->least + (nrand48(seed) >> 8) % (operand->most - operand->least + 1);
            asking->operands[i][at] = (double)drawn / (operand->in_eighths ? 8 : 1);
            number_store(asking_dtype(asking, operand->is_index), data, at,
                         asking->operands[i][at]);
        }
    }
    if (!asking_make(asking, &question->result, question->gives_index, &asking->output,
                     &asking->answer))
        return false;
    question->answer(question, asking->operands, asking->answer);
    return true;
}

/* Runs the job over an output of NaN, or of an integer that no answer has. */
static bool asking_check(struct asking *asking) {
    const struct question *question = asking->question;
    struct gpufuse_error *error = &asking->session->error;
    enum gpufuse_dtype dtype = gpufuse_tensor_dtype(asking->output);
    size_t count = shape_element_count(&question->result), wrong = 0, first = 0;
    void *data = gpufuse_tensor_data(asking->output);
    memset(data, dtype_is_float(dtype) ? 0xff : 0x7f, count * dtype_size(dtype));
    if (!gpufuse_run(asking->workload, asking->inputs, &asking->output, error))
        return false;
    double tolerance = question->tolerance;
    if (tolerance > 0 && dtype_is_half(dtype))
        tolerance = HALF_TOLERANCE;
    for (size_t i = 0; i < count; i++) {
        union element stored;
        number_store(dtype, &stored, 0, asking->answer[i]);
        double right = number_load(dtype, &stored, 0);
        if (!(fabs(number_load(dtype, data, i) - right) <= tolerance * (1 + fabs(right))) &&
            wrong++ == 0)
            first = i;
    }
    return wrong == 0 ||
           error_set(error, GPUFUSE_ERROR_DEVICE,
                     "%zu of %zu elements are wrong; element %zu is %.9g, and not %.9g", wrong,
                     count, first, number_load(dtype, data, first), asking->answer[first]);
}

static bool asking_check_tuned(struct asking *asking) {
    json_t *reply = session_try_request(
        asking->session, "tune", json_pack("{ss}", "level", "rapid"),
        &(struct gpufuse_request_options){.workload = asking->workload, .inputs = asking->inputs});
    bool tuned = reply != NULL;
    json_decref(reply);
    return (tuned && asking_check(asking)) || error_prefix(&asking->session->error, "when tuned");
}

static void asking_free(struct asking *asking) {
    for (size_t i = 0; i < MAX_OPERANDS; i++) {
        gpufuse_tensor_free(asking->inputs[i]);
        free(asking->operands[i]);
    }
    gpufuse_tensor_free(asking->output);
    free(asking->answer);
    gpufuse_workload_free(asking->workload);
}

/* The finding. Unless it passed, the session has the error. */
static const char *ask(struct session *session, const struct question *question,
                       enum gpufuse_dtype dtype, bool *passed) {
    struct asking asking = {.session = session, .question = question, .dtype = dtype};
    bool is_tuned = question->is_tuned && dtype == GPUFUSE_F32;
    const char *verdict = is_tuned ? "right, and when tuned too" : "right";
    *passed = asking_load(&asking) && asking_prepare(&asking) && asking_check(&asking) &&
              (!is_tuned || asking_check_tuned(&asking));
    if (!*passed) {
        verdict = session->error.message;
        *passed = dtype == GPUFUSE_F64 && session->error.code == GPUFUSE_ERROR_UNSUPPORTED;
    }
    asking_free(&asking);
    return session_format(session, "%s in %s: %s", question->title, dtype_name(dtype), verdict);
}

void self_test_run(struct session *session,
                   void (*report)(void *context, bool passed, const char *finding), void *context) {
    session->timeout_ms = 0; /* tuning takes its time */
    bool is_connected = true;
    for (size_t i = 0; questions[i].title; i++) {
        for (int dtype = 0; is_connected && dtype < DTYPE_COUNT; dtype++) {
            if (!(questions[i].dtypes >> dtype & 1))
                continue;
            bool passed;
            const char *finding = ask(session, &questions[i], dtype, &passed);
            report(context, passed, finding);
            is_connected = passed || session->error.code != GPUFUSE_ERROR_CONNECTION;
        }
    }
}
