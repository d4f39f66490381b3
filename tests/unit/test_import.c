/* libgpufuse-import through its public interface: what it writes it reads back, and no file that
 * was cut short or had a byte changed makes it stray, which the sanitizers would see. */
#include "tests/unit/unit.h"

#include <gpufuse/import.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const uint8_t pixels[2][3][4] = {{{1, 2, 3, 4}, {5}, {6}}, {{7}, {8}, {9, 10, 11, 255}}};
static const struct gpufuse_shape pixels_shape = {3, {2, 3, 4}};

static const char workload[] =
    "{\"version\": 1, \"constants\": [{\"name\": \"w\", \"dtype\": \"u8\", \"shape\": [2, 3, 4],"
    " \"file\": \"a.npy\"}], \"ops\": [], \"outputs\": [\"w\"]}";

/* y = Softmax(x + w) in opset 11, where x is f32[n, 2] and w is {1, 2}. */
static const char model[] = "\x3a\x4c"                                    /* graph */
                            "\x0a\x0e\x0a\x01x\x0a\x01w\x12\x01t\x22\x03" /* node */
                            "Add"
                            "\x0a\x0f\x0a\x01t\x12\x01y\x22\x07" /* node */
                            "Softmax"
                            "\x2a\x11\x08\x02\x10\x01\x42\x01w\x4a\x08" /* initializer */
                            "\x00\x00\x80\x3f\x00\x00\x00\x40"
                            "\x5a\x11\x0a\x01x\x12\x0c\x0a\x0a\x08\x01\x12\x06" /* input */
                            "\x0a\x00\x0a\x02\x08\x02"
                            "\x62\x03\x0a\x01y" /* output */
                            "\x42\x02\x10\x0b"; /* opset */

static void check_pixels(const struct gpufuse_array *array) {
    assert_non_null(array);
    assert_int_equal(array->dtype, GPUFUSE_U8);
    assert_int_equal(array->shape.rank, 3);
    assert_memory_equal(array->shape.dims, pixels_shape.dims, 3 * sizeof(int64_t));
    assert_int_equal(array->size, sizeof pixels);
    assert_memory_equal(array->data, pixels, sizeof pixels);
}

/* Writes the same array as a.npy, a.png and, with a workload, a.json.safetensors. */
static int files_create(void **state) {
    char *directory = strdup("/tmp/gpufuse-import-XXXXXX");
    assert_int_equal(chdir(mkdtemp(directory)), 0);
    *state = directory;
    assert_true(gpufuse_array_write("a.npy", GPUFUSE_U8, &pixels_shape, pixels, NULL));
    assert_true(gpufuse_array_write("a.png", GPUFUSE_U8, &pixels_shape, pixels, NULL));
    struct gpufuse_import *import =
        gpufuse_import_memory(GPUFUSE_FORMAT_JSON, workload, strlen(workload), ".", NULL);
    assert_non_null(import);
    assert_true(gpufuse_import_save(import, "a.json", NULL));
    gpufuse_import_free(import);
    return 0;
}

static int files_remove(void **state) {
    int failed = unlink("a.npy") | unlink("a.png") | unlink("a.json") |
                 unlink("a.json.safetensors") | rmdir(*state);
    free(*state);
    return failed;
}

static void test_what_is_written_reads_back(void **state) {
    (void)state;
    const char *paths[] = {"a.npy", "a.png", "a.json.safetensors"};
    for (size_t i = 0; i < sizeof paths / sizeof *paths; i++) {
        struct gpufuse_array *array = gpufuse_array_read(paths[i], NULL, NULL);
        check_pixels(array);
        gpufuse_array_free(array);
    }
    struct gpufuse_import *import = gpufuse_import_file("a.json", NULL);
    assert_int_equal(gpufuse_import_constant_count(import), 1);
    assert_string_equal(gpufuse_import_constant_name(import, 0), "w");
    check_pixels(gpufuse_import_constant(import, 0));
    assert_null(gpufuse_import_constant(import, 1));
    gpufuse_import_free(import);
}

static void test_memory_names_no_file_without_a_directory(void **state) {
    (void)state;
    struct gpufuse_error error;
    assert_null(
        gpufuse_import_memory(GPUFUSE_FORMAT_JSON, workload, strlen(workload), NULL, &error));
    assert_non_null(strstr(error.message, "no directory"));
}

static void check_cuts_are_refused(const char *path, off_t size) {
    while (size-- > 0) {
        struct gpufuse_error error = {0};
        assert_int_equal(truncate(path, size), 0);
        assert_null(gpufuse_array_read(path, NULL, &error));
        assert_int_equal(error.code, GPUFUSE_ERROR_INVALID);
        assert_non_null(strstr(error.message, path));
    }
}

static void test_arrays_that_were_cut_short_are_refused(void **state) {
    (void)state;
    const char *paths[] = {"a.npy", "a.json.safetensors"};
    for (size_t i = 0; i < sizeof paths / sizeof *paths; i++) {
        struct stat status;
        assert_int_equal(stat(paths[i], &status), 0);
        check_cuts_are_refused(paths[i], status.st_size);
    }
}

static void test_damaged_models_import_or_say_why_not(void **state) {
    (void)state;
    uint8_t bytes[sizeof model - 1];
    memcpy(bytes, model, sizeof bytes);
    struct gpufuse_import *whole =
        gpufuse_import_memory(GPUFUSE_FORMAT_ONNX, bytes, sizeof bytes, NULL, NULL);
    assert_non_null(whole);
    assert_memory_equal(gpufuse_import_constant(whole, 0)->data, ((float[]){1, 2}), 8);
    gpufuse_import_free(whole);

    for (size_t at = 0; at < sizeof bytes; at++) {
        for (int change = 0; change < 256; change++, bytes[at]++) {
            struct gpufuse_error error = {0};
            size_t size = change ? sizeof bytes : at;
            struct gpufuse_import *import =
                gpufuse_import_memory(GPUFUSE_FORMAT_ONNX, bytes, size, NULL, &error);
            assert_true(import || (error.code && *error.message));
            gpufuse_import_free(import);
        }
    }
}

int main(void) {
#define WITH_FILES(test) cmocka_unit_test_setup_teardown(test, files_create, files_remove)
    const struct CMUnitTest tests[] = {
        WITH_FILES(test_what_is_written_reads_back),
        WITH_FILES(test_arrays_that_were_cut_short_are_refused),
        cmocka_unit_test(test_memory_names_no_file_without_a_directory),
        cmocka_unit_test(test_damaged_models_import_or_say_why_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
