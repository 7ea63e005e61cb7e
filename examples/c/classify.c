/* Says what a picture shows, with the ResNet-18 engine that save_classifier.py makes. */
#include <rushlight.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static _Noreturn void stop(const char *message) {
    fprintf(stderr, "classify: %s\n", message);
    exit(EXIT_FAILURE);
}

/* The pixels of a binary PPM file, as [height, width, 3]. */
static void *read_picture(const char *path, int64_t shape[3]) {
    FILE *file = fopen(path, "rb");
    int maximum = 0;
    if (!file ||
        fscanf(file, "P6 %5" SCNd64 " %5" SCNd64 " %5d", &shape[1], &shape[0], &maximum) != 3)
        stop("cannot read the picture as a binary PPM file");
    shape[2] = 3;
    size_t size = (size_t)(shape[0] * shape[1] * shape[2]);
    void *pixels = malloc(size);
    if (!pixels || maximum != 255 || fgetc(file) == EOF || fread(pixels, 1, size, file) != size)
        stop("cannot read the picture's pixels as bytes");
    fclose(file);
    return pixels;
}

int main(int argc, char **argv) {
    if (argc != 3)
        stop("usage: classify ENGINE PICTURE.ppm");
    int64_t shape[3];
    rush_tensor picture = {read_picture(argv[2], shape), RUSH_U8, 3, shape, NULL};

    rush_engine *engine = NULL;
    rush_outputs *outputs = NULL;
    if (rush_engine_load(argv[1], NULL, &engine) ||
        rush_engine_run(engine, &picture, 1, NULL, &outputs))
        stop(rush_last_error());

    const rush_tensor *classes = rush_outputs_find(outputs, "classes");
    const rush_tensor *chances = rush_outputs_find(outputs, "chances");
    if (!classes || !chances)
        stop("the engine is not a classifier");
    for (int64_t i = 0; i < classes->shape[0]; i++) {
        char key[32];
        snprintf(key, sizeof key, "class.%" PRId64, ((int64_t *)classes->data)[i]);
        const char *name = rush_engine_metadata_find(engine, key);
        printf("%.5f  %s\n", ((float *)chances->data)[i], name ? name : key);
    }

    rush_outputs_destroy(outputs);
    rush_engine_destroy(engine);
    free(picture.data);
    return 0;
}
