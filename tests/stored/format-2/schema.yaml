# What ehrsatz understood of the extract. Correct what is wrong, and pass this file with --schema.
# Whatever you delete is inferred again.
#
# Column types
#   integer, decimal, category, code, boolean, date, timestamp   are learnt
#   key                 is numbered afresh
#   label               (staff, sites) is learnt under new labels
#   identifier, text    are never learnt, and come back empty
# To leave a column out:            weight: drop
# To say what stands for "no value": weight: {type: decimal, missing: [-1, 999]}

version: 1
patients: patients                  # the table with one row a person
visits: null                        # the table with one row a visit
index_date: diagnosis_date          # the date from which a patient's other dates are counted
follow_up: [last_contact_date, death_date] # no event comes after the earliest of these patient columns
missing: []                         # what stands for no value, in every column
outcome: {column: died, event: "1"} # what the report tries to predict
quasi_identifiers: [birth_date, diagnosis_date, sex] # what an outsider may know of a patient
analyses: {}                        # regressions to check, such as {risk: {model: cox, predictors: [age, sex]}}
include:                            # who is studied, such as `adults: age >= 18`
rules:                              # what every patient obeys, such as `dates: nothing after death_date`
  dates: "nothing after death_date"
tables:
  patients:
    key: patient_id                 # the person
    columns:
      patient_id: key
      birth_date: date
      diagnosis_date: date
      last_contact_date: date
      death_date: date
      sex: category
      icd10_code: {type: code, system: icd}
      stage: category
      bmi: {type: decimal, decimals: 1}
      died: integer
  examinations:
    key: patient_id                 # the person
    time: exam_date                 # when a row happened
    end: null                       # when it ended
    rank: null                      # a row's place in its list
    kind: test                      # what a row is about, such as its code or test
    columns:
      patient_id: key
      exam_date: date
      test: category
      value: {type: decimal, decimals: 1}
  pathology:
    key: patient_id                 # the person
    time: pathology_date            # when a row happened
    end: null                       # when it ended
    rank: null                      # a row's place in its list
    kind: null                      # what a row is about, such as its code or test
    columns:
      patient_id: key
      pathology_date: date
      histology: drop
      grade: integer
      nodes_examined: integer
      nodes_positive: integer
  surgery:
    key: patient_id                 # the person
    time: surgery_date              # when a row happened
    end: discharge_date             # when it ended
    rank: null                      # a row's place in its list
    kind: procedure                 # what a row is about, such as its code or test
    columns:
      patient_id: key
      surgery_date: date
      discharge_date: date
      procedure: category
      approach: category
  chemotherapy:
    key: patient_id                 # the person
    time: start_date                # when a row happened
    end: end_date                   # when it ended
    rank: null                      # a row's place in its list
    kind: regimen                   # what a row is about, such as its code or test
    columns:
      patient_id: key
      start_date: date
      end_date: date
      regimen: category
  radiotherapy:
    key: patient_id                 # the person
    time: start_date                # when a row happened
    end: end_date                   # when it ended
    rank: null                      # a row's place in its list
    kind: null                      # what a row is about, such as its code or test
    columns:
      patient_id: key
      start_date: date
      end_date: date
      dose_gy: {type: decimal, decimals: 1}
      fractions: integer
