"""The feature values that trees and ferns compare: table columns, and tests on pixels."""
