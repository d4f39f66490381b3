/* A program of ONNX Runtime's that knows gpufuse only as a path:
 *
 *     test-provider RUNTIME PLUGIN MODEL SOCKET LENGTH...
 *
 * For each length, a thread runs the model's "x" = 0, 1, 2... to its "y". Then it prints a line for
 * each: the elements, or the error. */
#include <dlfcn.h>
#include <onnxruntime_c_api.h>
#include <pthread.h>
#include <stdio.h>

enum { LONGEST = 64, MOST_THREADS = 8, REPEATS = 5 };

struct call {
    const OrtApi *api;
    OrtSession *session;
    pthread_t thread;
    int64_t length;
    OrtValue *result;
    OrtStatus *failure;
};

static void check(const OrtApi *api, OrtStatus *status) {
    if (!status)
        return;
    fprintf(stderr, "%s\n", api->GetErrorMessage(status));
    exit(1);
}

static void *call_run(void *context) {
    struct call *call = context;
    const OrtApi *api = call->api;
    float elements[LONGEST];
    for (int i = 0; i < LONGEST; i++)
        elements[i] = (float)i;
    OrtMemoryInfo *memory;
    OrtValue *input;
    check(api, api->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));
    check(api, api->CreateTensorWithDataAsOrtValue(memory, elements, sizeof elements, &call->length,
                                                   1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
    for (int i = 0; i < REPEATS && !call->failure; i++) {
        api->ReleaseValue(call->result);
        call->result = NULL;
        call->failure =
            api->Run(call->session, NULL, (const char *[]){"x"}, (const OrtValue *[]){input}, 1,
                     (const char *[]){"y"}, 1, &call->result);
    }
    api->ReleaseValue(input);
    api->ReleaseMemoryInfo(memory);
    return NULL;
}

static void call_finish(struct call *call) {
    const OrtApi *api = call->api;
    float *elements = NULL;
    size_t size = 0;
    pthread_join(call->thread, NULL);
    if (call->failure) {
        printf("%s", api->GetErrorMessage(call->failure));
    } else {
        check(api, api->GetTensorMutableData(call->result, (void **)&elements));
        check(api, api->GetTensorSizeInBytes(call->result, &size));
    }
    for (size_t i = 0; i < size / sizeof *elements; i++)
        printf("%g ", elements[i]);
    printf("\n");
    api->ReleaseStatus(call->failure);
    api->ReleaseValue(call->result);
}

static OrtSession *session_create(const OrtApi *api, OrtEnv *environment, const char *model,
                                  const char *socket) {
    const OrtEpDevice *const *devices;
    size_t count;
    OrtSessionOptions *options;
    OrtSession *session;
    check(api, api->CreateSessionOptions(&options));
    check(api, api->GetEpDevices(environment, &devices, &count));
    for (size_t i = 0; i < count; i++)
        if (strcmp(api->EpDevice_EpName(devices[i]), "GpufuseExecutionProvider") == 0)
            check(api, api->SessionOptionsAppendExecutionProvider_V2(
                           options, environment, &devices[i], 1, (const char *[]){"socket"},
                           &socket, 1));
    check(api, api->CreateSession(environment, model, options, &session));
    api->ReleaseSessionOptions(options);
    return session;
}

int main(int count, char **words) {
    void *runtime = count > 5 && count <= 5 + MOST_THREADS ? dlopen(words[1], RTLD_NOW) : NULL;
    if (!runtime)
        return 2;
    const OrtApiBase *(*base)(void) = (const OrtApiBase *(*)(void))dlsym(runtime, "OrtGetApiBase");
    const OrtApi *api = base()->GetApi(23);
    OrtEnv *environment;
    check(api, api->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "test", &environment));
    check(api, api->RegisterExecutionProviderLibrary(environment, "gpufuse", words[2]));
    OrtSession *session = session_create(api, environment, words[3], words[4]);

    struct call calls[MOST_THREADS];
    for (int i = 0; i < count - 5; i++) {
        calls[i] =
            (struct call){.api = api, .session = session, .length = strtol(words[5 + i], NULL, 10)};
        pthread_create(&calls[i].thread, NULL, call_run, &calls[i]);
    }
    for (int i = 0; i < count - 5; i++)
        call_finish(&calls[i]);

    api->ReleaseSession(session);
    check(api, api->UnregisterExecutionProviderLibrary(environment, "gpufuse"));
    api->ReleaseEnv(environment);
    return 0;
}
