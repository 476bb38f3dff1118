#pragma once

#include "kernels/codecs/floats.h"
#include "kernels/codecs/int4.h"
#include "kernels/codecs/int4_exact.h"
#include "kernels/codecs/int8.h"
#include "kernels/codecs/lookup.h"
#include "kernels/codecs/trellis.h"
