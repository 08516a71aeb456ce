# A year of purchases, coupon redemptions and campaigns of 2,469 households.
# The Complete Journey, public retail data by 84.51°. `make data/complete_journey` fetches it.
sources:
  purchases:
    path: ../data/complete_journey/transactions.parquet
    user: household_id
    time: transaction_timestamp
    join: {path: ../data/complete_journey/products.parquet, key: product_id}
    fields:
      product: {kind: text, column: product_type, pool: average}
      product_type: category
      product_category: category
      department: category
      brand: category
      sales_value: amount
      quantity: amount
      retail_disc: amount
  redemptions:
    path: ../data/complete_journey/coupon_redemptions.parquet
    user: household_id
    time: redemption_date
    fields:
      coupon_upc: {kind: category, personal: false}    # a number this long could be a phone number
      campaign_id: category
  campaigns:
    path: ../data/complete_journey/campaigns.parquet
    user: household_id
    time: start_date
    join: {path: ../data/complete_journey/campaign_descriptions.parquet, key: campaign_id}
    fields:
      campaign_id: category
      campaign_type: category
samples:
  path: ../data/complete_journey/demographics.parquet
  user: household_id
  targets:
    - {name: children, column: kids_count, positive: [1, 2, 3+]}
    - {name: income_50k_up, column: income, positive: [50-74K, 75-99K, 100-124K, 125-149K, 150-174K, 175-199K, 200-249K, 250K+]}
