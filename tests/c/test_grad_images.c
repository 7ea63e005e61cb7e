/* The gradient rules of convolution, pooling, resizing and batch norm, by finite differences. */
#include "derivative_check.h"

#include <string.h>

/* Checks three derivatives, on those of these inputs that the call mentions. */
static void check_each(const char *const *calls, int count) {
    static const struct {
        const char *label, *type;
    } inputs[] = {
        {"%image", "n, 4, h, 5"},
        {"%other", "n, 4, h, 5"},
        {"%coarse", "n, 2, 3, 2"},
        {"%filter", "4, 2, 3, 2"},
        {"%depthwise", "4, 1, 2, 3"},
        {"%matrix", "h, 4"},
        {"%center", "4"},
        {"%scale", "4"},
        {"%shift", "4"},
    };
    for (int i = 0; i < count; i++) {
        text source = {0};
        text_append(&source, "symbol n hint 2\nsymbol h min 4 hint 6\n");
        for (int k = 0; k < COUNT_OF(inputs); k++)
            if (strstr(calls[i], inputs[k].label))
                text_append(&source, "%s = input f64[%s]\n", inputs[k].label, inputs[k].type);
        /* The sine keeps the higher derivatives of a linear operator from vanishing. */
        text_append(&source, "%%y = %s\n%%bent = sin(%%y)\noutput %%bent\n", calls[i]);
        check_derivatives(text_chars(&source), 3);
        text_free(&source);
    }
}

static void convolutions_with_groups_strides_dilation_and_uneven_padding(void **state) {
    (void)state;
    static const char *const calls[] = {
        "conv(%image, %filter; 2, 1, 1, 1, 1, 1, 0, 1, 1)",
        "conv(%image, %filter; 2, 2, 3, 1, 2, 0, 3, 1, 0)",
        "conv(%image, %depthwise; 4, 3, 2, 2, 1, 4, 1, 0, 2)",
        "conv_transpose(%image, %filter; 1, 1, 1, 1, 1, 1, 0, 0, 1)",
        "conv_transpose(%image, %filter; 2, 2, 3, 2, 1, 3, 0, -1, 2)",
        "conv_transpose(%image, %depthwise; 4, 2, 1, 1, 2, 0, 1, -3, -1)",
        "conv_weight_grad(%image, %coarse; 2, 2, 1, 1, 2, 1, 0, 3, 2)",
        "conv_weight_grad(%coarse, %image; 1, 1, 2, 2, 1, 2, 3, 2, 2)",
    };
    check_each(calls, COUNT_OF(calls));
}

static void pools_and_each_mode_of_resizing(void **state) {
    (void)state;
    static const char *const calls[] = {
        "max_pool(%image; (h + 1) // 2, 3, 3, 2, 2, 2, 1, 0, 1, 1)",
        "max_pool(%image; h - 2, 2, 2, 2, 1, 3, 0, 1, 2, 2)",
        "avg_pool(%image; (h + 1) // 2, 3, 3, 2, 2, 2, 1, 0, 0, 0)",
        "avg_pool(%image; h + 1, 1, 2, 3, 1, 3, 1, 0, 1, 5)",
        "adaptive_pool(%image; 3, h)",
        "adaptive_pool(%image; 1, 1)",
        "resize(%image; 2 * h, 3, nearest, 0, 2, 0.7)",
        "resize(%image; 3, h + 1, nearest_exact, 0, 0, 0)",
        "resize(%image; h + 3, 2, linear, 0, 0, 0)",
        "resize(%image; 1, 8, linear, 1, 0, 0)",
        "resize(%image; h // 2, 8, cubic, 0, 0.5, 1.7)",
        "resize(%image; h + 1, 3, cubic, 1, 0, 0)",
    };
    check_each(calls, COUNT_OF(calls));
}

static void both_halves_of_batch_norm(void **state) {
    (void)state;
    static const char *const calls[] = {
        "channel_moments(%image)",
        "channel_moments(%matrix)",
        "channel_moments(%image, %other)",
        "channel_moments(%matrix, %matrix)",
        "channel_affine(%image, %center, %scale, %shift)",
        "channel_affine(%matrix, %center, %scale, %shift)",
    };
    check_each(calls, COUNT_OF(calls));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(convolutions_with_groups_strides_dilation_and_uneven_padding),
        cmocka_unit_test(pools_and_each_mode_of_resizing),
        cmocka_unit_test(both_halves_of_batch_norm),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
