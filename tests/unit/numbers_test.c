#include "tests/unit/check.h"

static void test_e2m1(void) {
    const float magnitudes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    for (unsigned code = 0; code < 8; code++) {
        CHECK(e2m1_decode(code) == magnitudes[code] && e2m1_decode(code | 8) == -magnitudes[code]);
        CHECK(e2m1_encode(magnitudes[code]) == code);
    }
    for (unsigned code = 0; code < 7; code++) {
        float tie = (magnitudes[code] + magnitudes[code + 1]) / 2;
        CHECK(e2m1_encode(tie) == code + code % 2 && e2m1_encode(-tie) == 8 + code + code % 2);
        CHECK(e2m1_encode(nextafterf(tie, 0)) == code && e2m1_encode(nextafterf(tie, 9)) == code + 1);
    }
    CHECK(e2m1_encode(1e9f) == 7);
}

static void test_e4m3(void) {
    for (int byte = 0; byte <= 0x7E; byte++) {
        int exponent = byte >> 3, mantissa = byte & 7;
        float value = exponent ? ldexpf(1 + (float)mantissa / 8, exponent - 7) : ldexpf((float)mantissa, -9);
        CHECK(e4m3_decode(byte) == value && e4m3_encode(value) == byte);
        for (unsigned code = 0; code < 16; code++)
            CHECK(bf16_decode(bf16_encode(value * e2m1_decode(code))) == value * e2m1_decode(code));
        if (byte == 0x7E) break;
        float tie = (value + e4m3_decode(byte + 1)) / 2;
        CHECK(e4m3_encode(tie) == byte + byte % 2);
        CHECK(e4m3_encode(nextafterf(tie, 0)) == byte && e4m3_encode(nextafterf(tie, 999)) == byte + 1);
    }
    CHECK(e4m3_decode(0x7E) == 448);
}

static void test_bf16(void) {
    CHECK(bf16_encode(1 + 0x1p-8f) == 0x3F80 && bf16_encode(1 + 0x3p-8f) == 0x3F82);
    CHECK(isnan(bf16_decode(bf16_encode(float_from_bits(0x7FFFFFFF)))));
}

static void test_zero_block(void) {
    const float zeros[NVFP4_BLOCK] = {0};
    uint8_t codes[NVFP4_BLOCK / 2];
    CHECK(e4m3_decode(nvfp4_encode_block(codes, zeros, nvfp4_tensor_scale(0))) == 1);
    for (int i = 0; i < NVFP4_BLOCK / 2; i++) CHECK(codes[i] == 0);
}

// Every code under every scale decodes to its product, and is quantized back to itself.
static void test_every_block(void) {
    for (uint8_t scale = 1; scale <= 0x7E; scale++) {
        uint8_t codes[NVFP4_BLOCK / 2] = {0}, again[NVFP4_BLOCK / 2];
        float values[NVFP4_BLOCK], tensor_scale = ldexpf(1, draw(-20, 20));
        int turn = draw(0, NVFP4_BLOCK - 1);
        for (int i = 0; i < NVFP4_BLOCK; i++) codes[i / 2] |= (i + turn) % 16 << i % 2 * 4;
        nvfp4_decode_block(values, codes, scale, tensor_scale);
        CHECK(nvfp4_encode_block(again, values, tensor_scale) == scale);
        for (int i = 0; i < NVFP4_BLOCK; i++) {
            unsigned code = (i + turn) % 16;
            CHECK(values[i] == e2m1_decode(code) * e4m3_decode(scale) * tensor_scale);
            CHECK((again[i / 2] >> i % 2 * 4 & 15U) == (code == 8 ? 0 : code)); // minus zero becomes zero
        }
    }
}

// In a block of any magnitude, no other code is nearer to a value than the one it gets.
static void test_random_block(void) {
    float values[NVFP4_BLOCK], decoded[NVFP4_BLOCK], size = ldexpf(1, -draw(0, 24));
    float tensor_scale = nvfp4_tensor_scale(NOISE_BELL_MAX);
    uint8_t codes[NVFP4_BLOCK / 2];
    for (int i = 0; i < NVFP4_BLOCK; i++) values[i] = size * noise_bell(draw(0, 1 << 30), i);
    uint8_t scale = nvfp4_encode_block(codes, values, tensor_scale);
    CHECK(scale >= 1 && scale <= 0x7E);
    nvfp4_decode_block(decoded, codes, scale, tensor_scale);
    float step = e4m3_decode(scale) * tensor_scale;
    for (int i = 0; i < NVFP4_BLOCK; i++)
        for (unsigned code = 0; code < 16; code++)
            CHECK(fabsf(decoded[i] - values[i]) <=
                  fabsf(e2m1_decode(code) * step - values[i]) + 1e-5f * step);
}

static void test_noise(void) {
    enum { COUNT = 200000 };
    double sum = 0, squares = 0, products = 0;
    for (int i = 0; i < COUNT; i++) {
        double x = noise_bell(1, i);
        sum += x;
        squares += x * x;
        products += x * noise_bell(2, i);
    }
    CHECK(fabs(sum / COUNT) < 0.01 && fabs(squares / COUNT - 1) < 0.01 && fabs(products / COUNT) < 0.01);
}

int main(void) {
    test_e2m1();
    test_e4m3();
    test_bf16();
    test_zero_block();
    test_every_block();
    for (int i = 0; i < 20000; i++) test_random_block();
    test_noise();
    return check_status();
}
