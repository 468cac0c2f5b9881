"""The kernels of NormalizeObservation and NormalizeReward, which keep running means and variances.

They do Gymnasium's operations in the same order and precision. A kernel that returns None has
changed nothing, and leaves the step to Gymnasium. Kernels return None for whatever NumPy might warn
about, and wherever NumPy 1 and NumPy 2 promote differently.
"""
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

cimport numpy as cnp
from cpython.float cimport PyFloat_CheckExact
from cpython.long cimport PyLong_CheckExact
from libc.math cimport sqrt, sqrtf

from shmvec.native.arrays cimport PyArray_Scalar, as_contiguous, is_float, is_like, new_array


cdef extern from "<fenv.h>":
    enum: FE_DIVBYZERO, FE_INVALID, FE_OVERFLOW, FE_UNDERFLOW
    int feclearexcept(int flags)
    int fetestexcept(int flags)

cnp.import_array()

ctypedef fused Stored:  # the type of the statistics before the update
    float
    double

ctypedef fused Real:  # the type that the statistics and the observation are promoted to
    float
    double

cdef cnp.dtype FLOAT32 = np.dtype(np.float32), FLOAT64 = np.dtype(np.float64)
cdef object STATISTICS = RunningMeanStd, NUMPY_TRUE = np.True_, NUMPY_FALSE = np.False_
cdef object UPDATE = STATISTICS.update, UPDATE_FROM_MOMENTS = STATISTICS.update_from_moments
cdef type DOUBLE = np.float64
cdef frozenset REWARDS = frozenset([float, int, bool, DOUBLE, np.float32, np.int64, np.int32])
cdef int FAULTS = FE_DIVBYZERO | FE_INVALID | FE_OVERFLOW | FE_UNDERFLOW


def normalize_observation(wrapper, observation):
    """Returns what NormalizeObservation.observation would, or None to leave that to Gymnasium."""
    statistics, epsilon = wrapper.obs_rms, wrapper.epsilon
    if not is_plain(statistics):
        return None
    mean, var, count = statistics.mean, statistics.var, statistics.count
    if not (is_float(mean) and is_like(var, mean) and is_like(observation, mean)):
        return None
    cdef cnp.ndarray means = mean, variances = var, values = observation
    cdef int stored = cnp.PyArray_TYPE(means), given = cnp.PyArray_TYPE(values)
    cdef bint updating = wrapper._update_running_mean
    if not (0 <= given <= cnp.NPY_DOUBLE and cnp.PyArray_TYPE(variances) == stored
            and is_parameter(epsilon, stored) and is_parameter(count, stored)):
        return None
    # Whether NumPy would compute in float32. An update takes the observation's mean, which for
    # integers is a float64. Without an update, an integer of up to 16 bits minus a float32 is a
    # float32.
    cdef bint single = stored == cnp.NPY_FLOAT and (
        given == cnp.NPY_FLOAT or (given <= cnp.NPY_USHORT and not updating))
    cdef cnp.dtype real = FLOAT32 if single else FLOAT64
    cdef int ndim = cnp.PyArray_NDIM(values)
    cdef cnp.npy_intp size = cnp.PyArray_SIZE(values)
    cdef cnp.npy_intp* shape = cnp.PyArray_DIMS(values)
    cdef cnp.ndarray new_means, new_variances, result = new_array(FLOAT32, ndim, shape)
    values = as_contiguous(values, real.type_num)
    means, variances = as_contiguous(means, stored), as_contiguous(variances, stored)

    cdef double seen = count, tiny = epsilon
    clear_faults()
    if updating:
        new_means, new_variances = new_array(real, ndim, shape), new_array(real, ndim, shape)
        if single:
            update(floats(values), floats(means), floats(variances), seen, size,
                   floats(new_means), floats(new_variances))
        elif stored == cnp.NPY_FLOAT:
            update(doubles(values), floats(means), floats(variances), seen, size,
                   doubles(new_means), doubles(new_variances))
        else:
            update(doubles(values), doubles(means), doubles(variances), seen, size,
                   doubles(new_means), doubles(new_variances))
        means, variances, stored = new_means, new_variances, real.type_num
    cdef bint numbers
    if single:
        numbers = scale(floats(values), floats(means), floats(variances), tiny, size, result)
    elif stored == cnp.NPY_FLOAT:
        numbers = scale(doubles(values), floats(means), floats(variances), tiny, size, result)
    else:
        numbers = scale(doubles(values), doubles(means), doubles(variances), tiny, size, result)
    if not numbers or fetestexcept(FAULTS):
        return None
    if updating:
        statistics.mean, statistics.var, statistics.count = means, variances, count + 1
    return result


def normalize_reward(wrapper, result):
    """Returns what NormalizeReward.step makes of its env's result, or None to leave that to it."""
    if type(result) is not tuple or len(<tuple>result) != 5:
        return None
    observation, reward, terminated, truncated, info = <tuple>result
    statistics, before = wrapper.return_rms, wrapper.discounted_reward
    gamma, epsilon = wrapper.gamma, wrapper.epsilon
    cdef bint ended = terminated is True or terminated is NUMPY_TRUE
    if not (is_plain(statistics) and type(reward) in REWARDS
            and (ended or terminated is False or terminated is NUMPY_FALSE)
            and is_doubles(before, 1) and len(before) == 1
            and is_parameter(gamma, cnp.NPY_DOUBLE) and is_parameter(epsilon, cnp.NPY_DOUBLE)):
        return None
    old_mean, old_var, count = statistics.mean, statistics.var, statistics.count
    if not ((type(old_mean) is DOUBLE or is_doubles(old_mean, 0))
            and (type(old_var) is DOUBLE or is_doubles(old_var, 0))
            and is_parameter(count, cnp.NPY_DOUBLE)
            and (type(reward) is not int or is_parameter(reward, cnp.NPY_DOUBLE))):
        return None
    cdef bint updating = wrapper._update_running_mean
    cdef double value = reward, mean = old_mean, var = old_var
    cdef cnp.ndarray after = new_array(FLOAT64, 1, cnp.PyArray_DIMS(<cnp.ndarray>before))

    clear_faults()
    doubles(after)[0] = doubles(before)[0] * <double>gamma * (not ended) + value
    if updating:
        update(doubles(after), &mean, &var, <double>count, 1, &mean, &var)
    value /= sqrt(var + <double>epsilon)
    normalized = PyArray_Scalar(&value, FLOAT64, NULL)
    if value != value or mean != mean or fetestexcept(FAULTS):
        return None
    wrapper.discounted_reward = after
    if updating:
        statistics.mean = PyArray_Scalar(&mean, FLOAT64, NULL)
        statistics.var = PyArray_Scalar(&var, FLOAT64, NULL)
        statistics.count = count + 1
    return observation, normalized, terminated, truncated, info


cdef inline void update(Real* values, Stored* means, Stored* variances, double count,
                        Py_ssize_t size, Real* new_means, Real* new_variances) noexcept:
    """Merges one observation into the statistics, as a batch of one.

    That batch's variance is written as `value - value` instead of 0, so that an infinity sets the
    flag FE_INVALID, as it does in NumPy.
    """
    cdef Real delta, squares, total = <Real>(count + 1)
    cdef Py_ssize_t i
    for i in range(size):
        delta = values[i] - means[i]
        squares = <Real>(variances[i] * <Stored>count) + (values[i] - values[i])
        new_variances[i] = (squares + delta * delta * <Real>count / total) / total
        new_means[i] = means[i] + delta / total


cdef inline bint scale(Real* values, Stored* means, Stored* variances, double epsilon,
                       Py_ssize_t size, cnp.ndarray result) noexcept:
    """Writes the normalised values to `result`. Returns False if one of them is NaN.

    The bits of a NaN depend on the order of the operands, and so might differ from NumPy's.
    """
    cdef float* scaled = floats(result)
    cdef Stored deviation
    cdef int nans = 0
    cdef Py_ssize_t i
    for i in range(size):
        if Stored is float:
            deviation = sqrtf(variances[i] + <float>epsilon)
        else:
            deviation = sqrt(variances[i] + epsilon)
        scaled[i] = <float>((values[i] - means[i]) / deviation)
        nans |= scaled[i] != scaled[i]
    return not nans


cdef inline bint is_plain(statistics) except -1:
    """Whether `statistics` is Gymnasium's own RunningMeanStd, with its own update methods."""
    if type(statistics) is not STATISTICS:
        return False
    cdef dict own = statistics.__dict__
    return ("update" not in own and "update_from_moments" not in own and STATISTICS.update is UPDATE
            and STATISTICS.update_from_moments is UPDATE_FROM_MOMENTS)


cdef inline bint is_parameter(number, int stored) except -1:
    """Whether arithmetic with `number` keeps the type `stored`, in every version of NumPy."""
    if stored == cnp.NPY_FLOAT:
        return PyFloat_CheckExact(number) and -1e30 < <double>number < 1e30
    return (PyFloat_CheckExact(number) or type(number) is DOUBLE
            or (PyLong_CheckExact(number) and abs(number) < 2 ** 53))


cdef inline bint is_doubles(value, int ndim) noexcept:
    return (cnp.PyArray_CheckExact(value) and cnp.PyArray_NDIM(<cnp.ndarray>value) == ndim
            and cnp.PyArray_TYPE(<cnp.ndarray>value) == cnp.NPY_DOUBLE
            and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>value))


cdef inline void clear_faults() noexcept:
    if fetestexcept(FAULTS):  # testing the flags is much quicker than clearing them
        feclearexcept(FAULTS)


cdef inline float* floats(cnp.ndarray array) noexcept:
    return <float*>cnp.PyArray_DATA(array)


cdef inline double* doubles(cnp.ndarray array) noexcept:
    return <double*>cnp.PyArray_DATA(array)
