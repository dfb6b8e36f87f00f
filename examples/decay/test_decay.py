import unittest

from decay import mean_life, remaining


class Decay(unittest.TestCase):
    def test_two_half_lives_leave_a_quarter(self):
        self.assertAlmostEqual(remaining(11_460, 5_730), 0.25)

    def test_the_mean_life_of_carbon_14(self):
        self.assertEqual(round(mean_life(5_730)), 8_267)
