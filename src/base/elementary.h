/* exp, log, sin and cos in double precision, from basic operations alone: libm differs between
 * systems. For set-up and rotary tables, not for inner loops. Shared with CUDA code. */
#ifndef ISB_BASE_ELEMENTARY_H
#define ISB_BASE_ELEMENTARY_H

#include "base/floats.h"

#define ISB_PI 3.14159265358979323846
#define ISB_LN2 0.69314718055994530942

ISB_INLINE int64_t isb_nearest_integer(double x)
{
    return (int64_t)(x < 0 ? x - 0.5 : x + 0.5);
}

/* For |x| < 700. */
ISB_INLINE double isb_exp(double x)
{
    int64_t exponent = isb_nearest_integer(x / ISB_LN2);
    double rest = x - (double)exponent * ISB_LN2;
    double series = 1;
    for (int term = 14; term > 0; term--)
        series = 1 + series * rest / term;
    uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double power;
    memcpy(&power, &bits, sizeof power);
    return series * power;
}

/* For finite, normal x > 0. Sums 2 atanh((m - 1) / (m + 1)) for the mantissa m. */
ISB_INLINE double isb_log(double x)
{
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    /* The offset puts the mantissa between the square roots of 1/2 and 2. */
    int64_t exponent = (int64_t)((bits + 0x00095F619980C433U) >> 52) - 1023;
    bits -= (uint64_t)exponent << 52;
    double mantissa;
    memcpy(&mantissa, &bits, sizeof mantissa);
    double ratio = (mantissa - 1) / (mantissa + 1);
    double series = 0;
    for (int term = 21; term > 0; term -= 2)
        series = 1.0 / term + series * (ratio * ratio);
    return (double)exponent * ISB_LN2 + 2 * ratio * series;
}

/* Within 1e-9 for |x| < 2^24, which is enough for results that are rounded to float. */
ISB_INLINE void isb_sincos(double x, double *sine, double *cosine)
{
    int64_t quarters = isb_nearest_integer(x * (2 / ISB_PI));
    /* The first part of pi/2 has 26 bits, so its product is exact. */
    double r = x - (double)quarters * 0x1.921fb58p0 - (double)quarters * -0x1.dde973dcb3b3ap-27;
    double q = -r * r;
    double s = 1.0 / 362880 + q * (1.0 / 39916800);
    s = r * (1 + q * (1.0 / 6 + q * (1.0 / 120 + q * (1.0 / 5040 + q * s))));
    double c = 1.0 / 40320 + q * (1.0 / 3628800 + q * (1.0 / 479001600));
    c = 1 + q * (1.0 / 2 + q * (1.0 / 24 + q * (1.0 / 720 + q * c)));
    uint64_t quadrant = (uint64_t)quarters & 3U;
    *sine = quadrant == 0 ? s : quadrant == 1 ? c : quadrant == 2 ? -s : -c;
    *cosine = quadrant == 0 ? c : quadrant == 1 ? -s : quadrant == 2 ? -c : s;
}

#endif
