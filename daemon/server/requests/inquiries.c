#include "daemon/server/requests/inquiries.h"

#include "daemon/base/allocate.h"
#include "daemon/graph/operators/table.h"
#include "daemon/graph/stages/script.h"
#include "daemon/kernels/explain.h"
#include "daemon/runtime/tune/profile.h"
#include "daemon/runtime/tune/tuner.h"
#include "daemon/server/connections/handles.h"
#include "daemon/server/requests/jobs.h"
#include "daemon/server/requests/states.h"
#include "daemon/server/setup/configuration.h"

#include <string.h>

/* What is to be planned: the workload, or one of its stages. */
struct topic {
    struct workload *workload;
    struct binding *inputs;
    struct binding *outputs;       /* NULL, unless there is a state */
    struct executable *executable; /* once it is tuned */
};

struct inquiry {
    struct deferral deferral;
    struct gate *gate;
    struct workload *workload;
    struct topic *topics;
    size_t topic_count;
    bool with_source, with_passes;
    struct client_state *state; /* that the job is to be explained with, or NULL */

    /* For tuning. */
    enum effort effort;
    struct task reporting;
    atomic_bool is_reporting;
    atomic_size_t done, total;
};

static void inquiry_dispose(struct deferral *deferral) {
    struct inquiry *inquiry = (struct inquiry *)deferral;
    for (size_t i = 0; i < inquiry->topic_count; i++) {
        const struct topic *topic = &inquiry->topics[i];
        for (size_t j = 0; j < topic->workload->model->graph->input_count; j++)
            free((void *)topic->inputs[j].elements);
        free(topic->inputs);
        free(topic->outputs);
        executable_release(topic->executable);
    }
    free(inquiry->topics);
    state_release(inquiry->state);
    workload_release(inquiry->workload);
}

/* The work */

static bool shapes_work(struct deferral *deferral, struct gpufuse_error *error) {
    struct inquiry *inquiry = (struct inquiry *)deferral;
    const struct model *model = inquiry->workload->model;
    struct gpufuse_shape *shapes = allocate(model->graph->output_count, sizeof *shapes, error);
    bool found =
        shapes && graph_output_shapes(model->graph, inquiry->topics->inputs,
                                      (const void *const *)model->shape_constants, shapes, error);
    writer_array(&deferral->reply, "shapes");
    for (size_t i = 0; found && i < model->graph->output_count; i++)
        writer_shape(&deferral->reply, NULL, &shapes[i], NULL);
    free(shapes);
    return found;
}

static struct plan_request topic_request(const struct topic *topic, enum plan_scope scope) {
    return (struct plan_request){
        .scope = scope, .inputs = topic->inputs, .outputs = topic->outputs};
}

static bool explain_work(struct deferral *deferral, struct gpufuse_error *error) {
    struct inquiry *inquiry = (struct inquiry *)deferral;
    size_t count = inquiry->topic_count;
    struct plan **plans = allocate(count, sizeof *plans, error);
    bool explained = plans != NULL;
    for (size_t i = 0; explained && i < count; i++) {
        struct plan_request request = topic_request(&inquiry->topics[i], SCOPE_CLASS);
        request.dumps_passes = inquiry->with_passes;
        explained =
            (plans[i] = model_plan(inquiry->topics[i].workload->model, request, error)) != NULL;
    }
    explained = explained && plans_explain(plans, NULL, count, inquiry->with_source,
                                           writer_value(&deferral->reply, "plan"), error);
    for (size_t i = 0; plans && i < count; i++)
        plan_free(plans[i]);
    free(plans);
    return explained;
}

static struct stream trial_stream(struct client *client) {
    return (struct stream){.kind = STREAM_CLIENT,
                           .priority = PRIORITY_LOW,
                           .share = &client->user->account.share,
                           .origin = client->stream.origin,
                           &client->stop_tuning};
}

static struct unit_timing *topic_profile(struct inquiry *inquiry, struct topic *topic,
                                         struct gpufuse_error *error) {
    struct client *client = inquiry->deferral.request.client;
    struct stream stream = trial_stream(client);
    struct plan_request job = topic_request(topic, SCOPE_CLASS);
    job.dumps_passes = inquiry->with_passes;
    struct executable_order order = {
        .model = topic->workload->model, .request = &job, .origin = stream.origin};
    topic->executable = executable_start(&order, error);
    if (!topic->executable || !executable_finish(topic->executable, error))
        return NULL;
    return profile_take(topic->executable, &stream, client->quota, error);
}

static bool profile_work(struct deferral *deferral, struct gpufuse_error *error) {
    struct inquiry *inquiry = (struct inquiry *)deferral;
    size_t count = inquiry->topic_count;
    struct plan **plans = allocate(count, sizeof *plans, error);
    struct unit_timing **timings = allocate(count, sizeof *timings, error);
    bool explained = plans && timings;
    for (size_t i = 0; explained && i < count; i++) {
        explained = (timings[i] = topic_profile(inquiry, &inquiry->topics[i], error)) != NULL;
        plans[i] = explained ? inquiry->topics[i].executable->plan : NULL;
    }
    explained = explained && plans_explain(plans, timings, count, inquiry->with_source,
                                           writer_value(&deferral->reply, "plan"), error);
    for (size_t i = 0; timings && i < count; i++)
        free(timings[i]);
    free(timings);
    free(plans);
    return explained;
}

static void tune_report(struct task *task) {
    struct inquiry *inquiry = CONTAINER_OF(task, struct inquiry, reporting);
    struct client *client = inquiry->deferral.request.client;
    struct writer *message = reply_start(&client->clients->reply, inquiry->deferral.request.id);
    inquiry->is_reporting = false;
    writer_map(message, "progress");
    writer_unsigned(message, "done", inquiry->done);
    writer_unsigned(message, "total", inquiry->total);
    client_send(client, message);
}

static void tune_progress(void *context, size_t done, size_t total) {
    struct inquiry *inquiry = context;
    inquiry->total = total;
    inquiry->done = done;
    if (!atomic_exchange(&inquiry->is_reporting, true))
        mailbox_post(inquiry->gate->mailbox, &inquiry->reporting, tune_report);
}

static bool topic_tune(struct inquiry *inquiry, struct topic *topic, struct gpufuse_error *error) {
    struct deferral *deferral = &inquiry->deferral;
    struct client *client = deferral->request.client;
    struct stream stream = trial_stream(client);
    struct plan_request job = topic_request(topic, SCOPE_SHAPE);
    struct tuner tuner = {.request = {.model = topic->workload->model,
                                      .job = &job,
                                      .stream = &stream,
                                      .quota = client->quota,
                                      .effort = inquiry->effort,
                                      .progress = tune_progress,
                                      .context = inquiry}};
    bool tuned = true;
    while (tuned && !tuner.is_done)
        tuned = tuner_advance(&tuner, error);
    struct executable_order order = {.model = topic->workload->model,
                                     .request = &job,
                                     .choices = tuner.choices,
                                     .origin = stream.origin};
    tuned = tuned && (topic->executable = executable_start(&order, error)) &&
            executable_finish(topic->executable, error);
    if (tuned)
        tuner_report(&tuner, &deferral->reply);
    tuner_clear(&tuner);
    return tuned;
}

static bool tune_work(struct deferral *deferral, struct gpufuse_error *error) {
    struct inquiry *inquiry = (struct inquiry *)deferral;
    writer_array(&deferral->reply, "kernels");
    for (size_t i = 0; i < inquiry->topic_count; i++)
        if (!topic_tune(inquiry, &inquiry->topics[i], error))
            return false;
    return true;
}

static bool tune_conclude(struct deferral *deferral, struct gpufuse_error *error) {
    (void)error;
    struct inquiry *inquiry = (struct inquiry *)deferral;
    for (size_t i = 0; i < inquiry->topic_count; i++) {
        const struct topic *topic = &inquiry->topics[i];
        struct plan_request job = topic_request(topic, SCOPE_SHAPE);
        plans_add(topic->workload, &job, topic->executable);
    }
    return true;
}

/* A plan that serves the job knows its shapes. */
static bool shapes_recall(struct inquiry *inquiry) {
    struct plan_request job = topic_request(inquiry->topics, SCOPE_CLASS);
    struct fitting found = {0};
    bool is_known = plans_find(inquiry->workload, &job, &found);
    if (is_known) {
        const struct plan *plan = found.executable->plan;
        writer_array(&inquiry->deferral.reply, "shapes");
        for (size_t i = 0; i < plan->graph->output_count; i++) {
            struct gpufuse_shape shape = shape_in(plan->output_shapes[i], found.figures);
            writer_shape(&inquiry->deferral.reply, NULL, &shape, NULL);
        }
    }
    fitting_clear(&found);
    buffer_free(&found.room);
    return is_known;
}

/* Finding the inputs */

static void topic_take_state(struct topic *topic, const struct client_state *state,
                             struct gpufuse_error *error) {
    size_t count = topic->workload->model->graph->output_count;
    if (topic->workload != state->workload ||
        !(topic->outputs = allocate(count, sizeof *topic->outputs, error)))
        return;
    for (size_t i = 0; i < count; i++)
        topic->outputs[i].is_unbound = true;
    state_describe(state, topic->inputs, topic->outputs);
}

static void inquiry_proceed(struct inquiry *inquiry) {
    struct deferral *deferral = &inquiry->deferral;
    if (inquiry->state && deferral->error.code == GPUFUSE_OK)
        topic_take_state(inquiry->topics, inquiry->state, &deferral->error);
    if (deferral->error.code != GPUFUSE_OK ||
        (deferral->hooks->work == shapes_work && shapes_recall(inquiry)))
        deferral_end(deferral);
    else
        deferral_start(deferral, inquiry->gate);
}

static struct binding *inquiry_add_topic(struct inquiry *inquiry, struct workload *workload,
                                         struct gpufuse_error *error) {
    struct binding *inputs = allocate(workload->model->graph->input_count, sizeof *inputs, error);
    if (inputs)
        inquiry->topics[inquiry->topic_count++] =
            (struct topic){.workload = workload, .inputs = inputs};
    return inputs;
}

/* A stage that runs more than once is taken as it first ran. */
static void inquiry_take_topic(struct submission *asker, struct submission *job) {
    struct inquiry *inquiry = asker->context;
    for (size_t i = 0; i < inquiry->topic_count; i++)
        if (inquiry->topics[i].workload == job->workload)
            return;
    struct binding *inputs = inquiry_add_topic(inquiry, job->workload, &asker->job.error);
    for (size_t i = 0; inputs && i < job->operands.input_count; i++) {
        inputs[i] = job->operands.bindings[i];
        job->operands.bindings[i].elements = NULL;
    }
}

static void inquiry_take_inputs(struct submission *submission) {
    struct inquiry *inquiry = submission->context;
    struct deferral *deferral = &inquiry->deferral;
    const struct operands *operands = &submission->operands;
    bool has_run = submission->kind == SUBMISSION_SCRIPT;
    if (submission->job.error.code == GPUFUSE_OK && !has_run)
        inquiry_take_topic(submission, submission);
    deferral->error = submission->job.error;
    if (!has_run || deferral->hooks->work != shapes_work) {
        inquiry_proceed(inquiry);
        return;
    }
    writer_array(&deferral->reply, "shapes");
    for (size_t i = operands->input_count; i < operands->count; i++)
        writer_shape(&deferral->reply, NULL, &operands->list[i].view.shape, NULL);
    deferral_end(deferral);
}

static void inquiry_bind_inputs(struct inquiry *inquiry, const struct call *call) {
    struct submission *submission =
        submission_read(call, SUBMISSION_BARRIER, &inquiry->deferral.error);
    if (!submission) {
        inquiry_proceed(inquiry);
        return;
    }
    submission->context = inquiry;
    submission->then = inquiry_take_inputs;
    submission->watch = inquiry_take_topic;
    if (submission->job.error.code == GPUFUSE_OK &&
        (inquiry->workload->has_shape_inputs || submission->kind == SUBMISSION_SCRIPT)) {
        queue_add(submission);
        return;
    }
    inquiry_take_inputs(submission);
    submission_free(submission);
}

static bool dimensions_read(msgpack_object_map map, msgpack_zone *zone,
                            struct graph_dimension *dimensions, struct gpufuse_error *error) {
    for (size_t i = 0; i < map.size; i++) {
        const msgpack_object *key = &map.ptr[i].key, *size = &map.ptr[i].val;
        if (key->type != MSGPACK_OBJECT_STR || size->type != MSGPACK_OBJECT_POSITIVE_INTEGER ||
            size->via.u64 > INT64_MAX)
            return error_set(error, GPUFUSE_ERROR_INVALID,
                             "\"dimensions\" must map names to sizes that are not negative");
        char *symbol = msgpack_zone_malloc(zone, key->via.str.size + 1);
        if (!symbol)
            return error_out_of_memory(error);
        *(char *)mempcpy(symbol, key->via.str.ptr, key->via.str.size) = '\0';
        dimensions[i] = (struct graph_dimension){.symbol = symbol, .size = size->via.i64};
    }
    return true;
}

static bool inquiry_size_inputs(struct inquiry *inquiry, const struct call *call,
                                struct gpufuse_error *error) {
    const struct graph *graph = inquiry->workload->model->graph;
    msgpack_object_map map = {0};
    for (size_t i = 0; i < graph->input_count; i++)
        if (graph->inputs[i].sets_shape)
            return error_set(error, GPUFUSE_ERROR_INVALID,
                             "the input \"%s\" sets a shape, so its elements must be given",
                             graph->inputs[i].name);
    if (!message_map(call->fields, "dimensions", FIELD_OPTIONAL, &map, error))
        return false;
    struct graph_dimension *dimensions = allocate(map.size, sizeof *dimensions, error);
    struct gpufuse_shape *shapes = allocate(graph->input_count, sizeof *shapes, error);
    bool sized = dimensions && shapes &&
                 dimensions_read(map, &call->services->zone, dimensions, error) &&
                 graph_input_shapes(graph, dimensions, map.size, shapes, error);
    size_t first = 0;
    sized = sized && (!graph->script || script_first_stage(graph, &first, error));
    struct workload *workload =
        graph->script ? inquiry->workload->stages[first] : inquiry->workload;
    struct binding *inputs = sized ? inquiry_add_topic(inquiry, workload, error) : NULL;
    for (size_t i = 0; inputs && i < workload->model->graph->input_count; i++) {
        const struct graph_value *input = workload->model->graph->inputs[i].value;
        inputs[i] = (struct binding){.dtype = input->dtype, .shape = shapes[input->port]};
    }
    free(dimensions);
    free(shapes);
    return inputs != NULL;
}

/* `options` has the gate, and what is particular to the request. */
static bool inquiry_start(struct call *call, const struct deferral_hooks *hooks,
                          const struct inquiry *options, struct gpufuse_error *error) {
    bool has_inputs = hooks->work == shapes_work || message_find(call->fields, "inputs");
    if (has_inputs && message_find(call->fields, "dimensions"))
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "give \"dimensions\" or \"inputs\", not both");
    struct handle *handle = call_handle_of(call, HANDLE_WORKLOAD, error);
    enum resource resource = hooks->work == shapes_work ? RESOURCE_JOBS : RESOURCE_BUILDS;
    struct inquiry *inquiry =
        handle ? deferral_create(call, sizeof *inquiry, hooks, resource, error) : NULL;
    if (!inquiry)
        return false;
    inquiry->gate = options->gate;
    inquiry->with_source = options->with_source;
    inquiry->with_passes = options->with_passes;
    inquiry->effort = options->effort;
    inquiry->workload = handle->object;
    inquiry->workload->references++;
    inquiry->topics = allocate(inquiry->workload->model->graph->stage_count + 1,
                               sizeof *inquiry->topics, &inquiry->deferral.error);
    const msgpack_object *recipe = message_find(call->fields, "with_state");
    if (recipe)
        inquiry->state = state_read_fields(inquiry->workload, recipe, &inquiry->deferral.error);
    if (!inquiry->topics || (recipe && !inquiry->state)) {
        deferral_end(&inquiry->deferral);
    } else if (has_inputs) {
        inquiry_bind_inputs(inquiry, call);
    } else {
        inquiry_size_inputs(inquiry, call, &inquiry->deferral.error);
        inquiry_proceed(inquiry);
    }
    return true;
}

bool handle_shapes(struct call *call, struct gpufuse_error *error) {
    static const struct deferral_hooks hooks = {.work = shapes_work, .dispose = inquiry_dispose};
    return inquiry_start(call, &hooks, &(struct inquiry){.gate = &call->client->user->errands},
                         error);
}

bool handle_explain(struct call *call, struct gpufuse_error *error) {
    static const struct deferral_hooks hooks = {.work = explain_work, .dispose = inquiry_dispose};
    static const struct deferral_hooks timed = {.work = profile_work, .dispose = inquiry_dispose};
    bool with_times = false;
    msgpack_object_map recipe;
    if (!message_map(call->fields, "with_state", FIELD_OPTIONAL, &recipe, error) ||
        !message_bool(call->fields, "times", FIELD_OPTIONAL, &with_times, error))
        return false;
    struct user *user = call->client->user;
    struct inquiry options = {.gate = with_times ? &user->tuning : &user->planning};
    return message_bool(call->fields, "source", FIELD_OPTIONAL, &options.with_source, error) &&
           message_bool(call->fields, "passes", FIELD_OPTIONAL, &options.with_passes, error) &&
           inquiry_start(call, with_times ? &timed : &hooks, &options, error);
}

bool handle_tune(struct call *call, struct gpufuse_error *error) {
    static const struct deferral_hooks hooks = {
        .work = tune_work, .conclude = tune_conclude, .dispose = inquiry_dispose};
    enum tune_mode mode = (enum tune_mode)call->services->settings->tune;
    char level[32] = "";
    if (!message_text(call->fields, "level", FIELD_OPTIONAL, level, sizeof level, error))
        return false;
    if (*level && (!tune_mode_parse(level, &mode) || mode == TUNE_OFF))
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "the level must be rapid, normal or exhaustive, not \"%s\"", level);
    struct inquiry options = {.gate = &call->client->user->tuning,
                              .effort = mode == TUNE_OFF ? EFFORT_NORMAL
                                                         : (enum effort)(mode - TUNE_RAPID)};
    return inquiry_start(call, &hooks, &options, error);
}
