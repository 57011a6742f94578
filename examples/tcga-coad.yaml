# A schema for the colon cancer registry of The Cancer Genome Atlas (TCGA-COAD). Its times are days from diagnosis.
outcome: {column: vital_status, event: Dead}
quasi_identifiers: [gender, race, ethnicity, age_at_initial_pathologic_diagnosis, initial_pathologic_dx_year]

include:
  staged: ajcc_pathologic_tumor_stage is present
  no treatment before surgery: history_neoadjuvant_treatment = No

rules:
  adults: age_at_initial_pathologic_diagnosis between 18 and 100
  the dead have a day of death: if vital_status = Dead then death_days_to is present
  the living have none: if vital_status = Alive then death_days_to is missing
  positive nodes were examined: lymph_nodes_examined_he_count <= lymph_nodes_examined_count
  drugs after diagnosis: clinical_drug_coad.pharmaceutical_tx_started_days_to >= 0
  drugs end after they start: pharmaceutical_tx_ended_days_to >= clinical_drug_coad.pharmaceutical_tx_started_days_to
  nothing after death: nothing after death_days_to
  stage I has no metastasis: never ajcc_pathologic_tumor_stage = 'Stage I' and ajcc_metastasis_pathologic_pm = M1*

analyses:
  death: {model: logistic, predictors: [age_at_initial_pathologic_diagnosis, gender, ajcc_nodes_pathologic_pn]}

tables:
  clinical_patient_coad:
    columns:
      birth_days_to: drop  # age is enough, and the day of birth says more about a person
      form_completion_date: drop
